"""References to bytes on disk, so that a set of any size is imported without holding its images."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from dist_msml.core.errors import UserError

MAX_FILE_BYTES = 2**30


class Blob(NamedTuple):
    """A whole file, or `size` bytes of one."""

    name: str
    """What the user would call it: `photos.zip/cats/1.jpg`."""
    path: str
    offset: int = 0
    size: int | None = None
    content: bytes | None = None
    """The bytes themselves, where they must outlive a scratch file."""

    def read(self) -> bytes:
        if self.content is not None:
            return self.content
        with open(self.path, "rb") as file:
            size = os.fstat(file.fileno()).st_size if self.size is None else self.size
            check_file_size(self.name, size)
            file.seek(self.offset)
            return file.read(size)


@dataclass
class SourceClass:
    """A class as found in a source. Its split is None where the source gives none."""

    name: str
    split: str | None
    images: list[Blob]


class Spool:
    """A scratch file for whatever has no file of its own: members of archives, arrays, shrunk photos."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = str(folder / "spool")
        self._file = open(self._path, "wb")  # noqa: SIM115

    def add(self, name: str, content: bytes) -> Blob:
        offset = self._file.tell()
        self._file.write(content)
        self._file.flush()
        return Blob(name, self._path, offset, len(content))

    def add_file(self, name: str, stream: IO[bytes]) -> Blob:
        """Copy `stream` to a scratch file of its own, for a reader that needs one."""
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            shutil.copyfileobj(stream, file, 2**20)
        return Blob(name, file.name)

    def add_pixels(self, name: str, pixels: np.ndarray) -> Blob:
        """Add uint8 [height, width], [height, width, 1] or [height, width, 3] as a Netpbm image."""
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in [(), (1,), (3,)]:
            raise UserError(
                f"{name} is {pixels.dtype} of shape {pixels.shape}; an image is uint8 (height, width, 3 or 1)"
            )
        header = f"P{6 if pixels.shape[2:] == (3,) else 5} {pixels.shape[1]} {pixels.shape[0]} 255\n"
        return self.add(name, header.encode() + pixels.tobytes())

    def close(self) -> None:
        self._file.close()


def check_file_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UserError(f"{name} has {size:,} bytes; the limit for one image or list is {MAX_FILE_BYTES:,}")
