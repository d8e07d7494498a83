"""A shard's index: where each image lies in the tar, and a checksum of its bytes."""

import hashlib
import tarfile
from collections.abc import Iterator
from typing import IO

import numpy as np

ENTRY = np.dtype([("offset", "<u8"), ("size", "<u4"), ("checksum", "V16")])
"""An index is one of these for each image, in the shard's order."""


def entry(offset: int, content: bytes) -> bytes:
    return offset.to_bytes(8, "little") + len(content).to_bytes(4, "little") + checksum(content)


def checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def tar_images(file: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """The encoded images of a shard. Importing `webdataset` for this would import torch."""
    with tarfile.open(fileobj=file, mode="r:") as tar:
        for member in tar:
            if member.name.endswith((".jpg", ".png")) and (content := tar.extractfile(member)):
                yield member, content.read()
