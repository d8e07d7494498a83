"""Where a data set's shards are, whether they are whole, and the images in them."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple, Self

from dist_msml.core.errors import UserError
from dist_msml.data.cache import Cache, RowFile
from dist_msml.data.fetch import BadContentError, Remote, concurrently, is_url, shown
from dist_msml.data.index import ENTRY, checksum, entry, tar_images
from dist_msml.data.manifest import MANIFEST, Shard

MAX_MANIFEST_BYTES = 2**28
ADVICE = "Copy the data set again, or prepare it again."
ALTERED = "is altered: its checksum differs from the manifest's"

_downloads = threading.Semaphore(4)  # of whole shards at once


class Place(NamedTuple):
    """An image of a shard, as its index describes it."""

    shard: Shard
    number: int
    offset: int
    size: int
    checksum: bytes


class ShardStore:
    """A prepared folder, here or at an fsspec address. It returns no bytes that it has not checked."""

    def __init__(self, location: str) -> None:
        self.remote = Remote(location) if is_url(location) else None
        self.location = shown(location) if self.remote else location
        self.cache = Cache()
        self._serves_ranges = True

    def for_streaming(self, cache: Cache) -> Self:
        store = copy(self)
        store.cache = cache
        if (remote := self.remote) and remote.is_web:  # A plain web server may send all, whatever is asked.
            store._serves_ranges = len(remote.request(MANIFEST, partial(remote.read, MANIFEST, 1, 2))) == 1
        return store

    @property
    def portable(self) -> bool:
        """Whether another process is sure to reach the same files, as it is not with memory://."""
        return self.remote is None or self.remote.fs.async_impl

    def read_manifest(self) -> bytes:
        if not self.remote:
            return Path(self.location, MANIFEST).read_bytes()
        with TemporaryDirectory() as folder:
            self.remote.download(MANIFEST, Path(folder, MANIFEST), lambda _: None, MAX_MANIFEST_BYTES)
            return Path(folder, MANIFEST).read_bytes()

    def check_size(self, shard: Shard) -> None:
        """Raise if `shard` is missing or has the wrong length. None of it is read."""
        if self.remote:
            size = self.remote.size(shard.file)
            self._refuse(shard.file, None if size is None else _size_fault(shard, size))
            return
        path = Path(self.location, shard.file)
        self._refuse(shard.file, _size_fault(shard, path.stat().st_size) if path.is_file() else "is missing")
        if shard.index_sha256 and not Path(self.location, shard.index_file).is_file():
            self._refuse(shard.index_file, "is missing")

    def check_whole(self, shard: Shard) -> None:
        """Raise unless every byte of `shard` and of its index is right."""
        self._open_verified(shard).close()
        if shard.index_sha256:
            self._index(shard)

    def images(self, shard: Shard) -> Iterator[tuple[str, bytes]]:
        """Stream the names and encoded images of the whole of `shard`."""
        with self._open_verified(shard) as file:
            for member, content in tar_images(file):
                yield f"{shard.file}/{member.name}", content

    def indexes(self, shards: Sequence[Shard]) -> list[bytes]:
        return self.each(self._index, shards)

    def read(self, places: Sequence[Place]) -> list[bytes]:
        """The encoded images at `places`, which are in the order of their shards and numbers."""
        whole, runs = [], []
        for _, group in groupby(places, lambda place: place.shard.file):
            members = list(group)
            if self.remote and self._serves_ranges and not self._path(members[0].shard).exists():
                neighbours = groupby(enumerate(members), lambda pair: pair[1].number - pair[0])
                runs += [[place for _, place in run] for _, run in neighbours]
            else:
                whole.append(members)
        contents = self.each(self._from_file, whole)
        if self.remote:
            ranges = [(run[0].shard.file, run[0].offset, run[-1].offset + run[-1].size) for run in runs]
            contents += self.remote.read_ranges(ranges, lambda i, reply: _cut_up(runs[i], reply))
        found = dict(zip(chain(*whole, *runs), chain(*contents), strict=True))
        return [found[place] for place in places]

    def each[Job, Result](self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
        return concurrently(function, jobs) if self.remote else list(map(function, jobs))

    def _from_file(self, places: list[Place]) -> list[bytes]:
        def pick(file: IO[bytes]) -> list[bytes]:
            with file:
                return [os.pread(file.fileno(), place.size, place.offset) for place in places]

        shard = places[0].shard
        with suppress(FileNotFoundError):
            if _match(places, contents := pick(self._path(shard).open("rb", buffering=0))):
                return contents
        contents = pick(self._open_verified(shard))  # This names the fault, or fetches a sound copy.
        self._refuse(shard.file, None if _match(places, contents) else ALTERED)
        return contents

    def _index(self, shard: Shard) -> bytes:
        index = self._stored_index(shard) if shard.index_sha256 else self._derived_index(shard)
        if (count := len(index) / ENTRY.itemsize) != shard.count:
            self._refuse(shard.file, f"holds {count:.0f} images, and the manifest lists {shard.count}")
        return index

    def _stored_index(self, shard: Shard) -> bytes:
        def attempt() -> bytes:
            file = shard.index_file
            index = self.remote.read(file) if self.remote else Path(self.location, file).read_bytes()
            if hashlib.sha256(index).hexdigest() != shard.index_sha256:
                raise BadContentError(f"it {ALTERED}. {ADVICE}")
            return index

        if self.remote:
            return self.remote.request(shard.index_file, attempt)
        try:
            return attempt()
        except (BadContentError, FileNotFoundError) as error:
            fault = ALTERED if isinstance(error, BadContentError) else "is missing"
            raise ShardError(f"{self.location}/{shard.index_file}", fault) from None

    def _derived_index(self, shard: Shard) -> bytes:
        """Format version 1 has only the checksum of the whole shard to vouch for an image."""
        kept = RowFile(self.cache, f"shards/indexes/{shard.sha256[:32]}", 1)
        row = memoryview(bytearray(shard.count * ENTRY.itemsize))
        if all(kept.read([0], [row])):
            return bytes(row)
        with self._open_verified(shard) as file:
            index = b"".join(entry(member.offset_data, content) for member, content in tar_images(file))
        kept.add([0], [memoryview(index)])
        return index

    def _path(self, shard: Shard) -> Path:
        """Where the whole shard lies on this machine, if it does."""
        folder = self.cache.root / "shards" / shard.sha256[:32] if self.remote else Path(self.location)
        return folder / shard.file

    def _open_verified(self, shard: Shard) -> IO[bytes]:
        path = self._path(shard)
        if not self.remote:
            self._refuse(shard.file, _fault(shard, path))
            return path.open("rb")
        with _downloads:
            while True:
                with suppress(FileNotFoundError):  # Another process made room before it was open.
                    self.remote.download(shard.file, path, partial(_fault, shard), shard.bytes)
                    file = path.open("rb")
                    self.cache.trim()
                    return file

    def _refuse(self, file: str, fault: str | None) -> None:
        if fault:
            raise ShardError(f"{self.location}/{file}", fault)


class ShardError(UserError):
    def __init__(self, where: str, fault: str) -> None:
        super().__init__(where, fault)
        self.problem = f"shard {where} {fault}"

    def __str__(self) -> str:
        return f"{self.problem}\n{ADVICE}"


def _cut_up(run: list[Place], reply: bytes) -> list[bytes]:
    """The images of a range that holds several neighbours."""
    start = 0 if len(reply) == run[0].shard.bytes else run[0].offset  # A proxy may drop the range at times.
    contents = [reply[place.offset - start : place.offset - start + place.size] for place in run]
    if not _match(run, contents):
        raise BadContentError(f"it {ALTERED}. {ADVICE}")
    return contents


def _match(places: list[Place], contents: list[bytes]) -> bool:
    return all(checksum(content) == place.checksum for place, content in zip(places, contents, strict=True))


def _size_fault(shard: Shard, size: int) -> str | None:
    if size == shard.bytes:
        return None
    return f"is {'cut short' if size < shard.bytes else 'altered'}: {size:,} bytes, not {shard.bytes:,}"


def _fault(shard: Shard, path: Path) -> str | None:
    if not path.is_file():
        return "is missing"
    with path.open("rb") as file:
        if fault := _size_fault(shard, os.fstat(file.fileno()).st_size):
            return fault
        return None if hashlib.file_digest(file, "sha256").hexdigest() == shard.sha256 else ALTERED
