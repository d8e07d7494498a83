"""Where a data set's shards are, whether they are whole, and the images in them."""

import hashlib
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from dist_msml.core.errors import UserError
from dist_msml.core.files import cache_dir
from dist_msml.data.manifest import MANIFEST, Shard


def is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class ShardStore:
    """A prepared folder, here or on a web server."""

    location: str

    def read_manifest(self) -> bytes:
        if is_url(self.location):
            from dist_msml.data.fetch import fetch_bytes

            return fetch_bytes(self._url(MANIFEST))
        return (Path(self.location) / MANIFEST).read_bytes()

    def verified(self, shard: Shard) -> Path:
        """A local file with exactly the bytes that the manifest lists for `shard`."""
        if is_url(self.location):
            from dist_msml.data.fetch import fetch_file

            path = cache_dir() / "shards" / shard.sha256[:32] / shard.file
            fetch_file(self._url(shard.file), path, partial(_fault, shard), shard.bytes)
            return path
        path = Path(self.location) / shard.file
        if fault := _fault(shard, path):
            raise UserError(f"shard {path} {fault}")
        return path

    def images(self, shard: Shard) -> Iterator[tuple[str, bytes]]:
        """Stream the names and encoded images of `shard`. Importing `webdataset` would import torch."""
        with tarfile.open(self.verified(shard), "r:") as tar:
            for member in tar:
                if member.name.endswith((".jpg", ".png")) and (file := tar.extractfile(member)):
                    yield f"{shard.file}/{member.name}", file.read()

    def _url(self, file: str) -> str:
        parts = urlsplit(self.location)
        return parts._replace(path=f"{parts.path.rstrip('/')}/{file}").geturl()


def _fault(shard: Shard, path: Path) -> str | None:
    if not path.is_file():
        return "is missing"
    if (size := path.stat().st_size) != shard.bytes:
        return f"is {'cut short' if size < shard.bytes else 'altered'}: {size:,} bytes, not {shard.bytes:,}"
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != shard.sha256:
            return "is altered: its checksum differs from the manifest's"
    return None
