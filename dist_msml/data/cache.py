"""The part of the cache that `data.cache_gb` bounds. Any process may remove any file of it at any time."""

import fcntl
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import xxhash

from dist_msml.core.errors import say
from dist_msml.core.files import cache_dir

FOLDERS = ("decoded", "features", "shards")
#: The names that we give. The cache may be a scratch folder in which the user keeps files too.
OURS = re.compile(
    r"(decoded|features)/v\d[^/]*/[0-9a-f]{32}\.raw|shards/(indexes/[0-9a-f]{32}|[0-9a-f]{32}/.+)"
)
TRIMMED_SHARE = 0.9  # some room is made at once, so that not every write has to list the files
WORD = 8  # bytes of an offset, and of a checksum


@dataclass(frozen=True)
class Cache:
    limit: float = math.inf
    root: Path = field(default_factory=cache_dir)

    @contextmanager
    def room(self, size: int, *, recount: bool = False) -> Iterator[None]:
        """Make room for `size` more bytes, and keep out every other writer while they are written."""
        self.root.mkdir(parents=True, exist_ok=True)
        with open(os.open(self.root / "usage", os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)  # FileLock would poll, and this is held for microseconds.
            used = int.from_bytes(ledger.read(WORD))  # never less than the truth
            if recount or not used or used + size > self.limit:
                used = self._evict(size)
            os.pwrite(ledger.fileno(), (used + size).to_bytes(WORD), 0)
            yield

    def trim(self) -> None:
        with suppress(OSError), self.room(0, recount=True):
            pass

    def _evict(self, wanted: int) -> int:
        """Remove the files that were used longest ago if `wanted` bytes do not fit. Return what is left."""
        files = []
        for path in (path for folder in FOLDERS for path in (self.root / folder).glob("*/*")):
            if path.suffix not in (".lock", ".partial") and OURS.fullmatch(str(path.relative_to(self.root))):
                with suppress(FileNotFoundError):
                    files.append((path.stat(), path))
        used = sum(status.st_size for status, _ in files)
        if used + wanted > self.limit:
            for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
                if used + wanted <= TRIMMED_SHARE * self.limit:
                    break
                path.unlink(missing_ok=True)
                used -= status.st_size
        return used


class RowFile:
    """Any of `count` rows of one length: a table of their offsets, then each with its checksum, as it came.

    Readers take no lock. A row that is absent, half written or damaged fails its checksum, and is a miss.
    """

    def __init__(self, cache: Cache, name: str, count: int) -> None:
        self._cache, self._path, self._table_bytes = cache, cache.root / name, count * WORD
        self._seed = xxhash.xxh32_intdigest(name.encode()) << 32  # No row passes for one of another file.

    def read(self, numbers: Sequence[int], rows: Sequence[memoryview]) -> list[bool]:
        """Fill `rows`, and say which were found. Unlike mapping, this keeps no pages in resident memory."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                found = self._read(file.fileno(), numbers, rows)
                with suppress(PermissionError):
                    os.utime(file.fileno())
                return found
        except OSError:
            return [False] * len(rows)

    def add(self, numbers: Sequence[int], rows: Sequence[memoryview]) -> None:
        """Keep `rows` if there is room. A run can do without."""
        size = self._table_bytes + sum(len(row) + WORD for row in rows)
        if size > self._cache.limit:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with (
                self._cache.room(size),
                open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file,
            ):
                self._append(file.fileno(), numbers, rows)
        except OSError as error:
            _say_once(f"Cannot write to the cache in {self._cache.root}: {error.strerror}. Reading goes on.")

    def _read(self, file: int, numbers: Sequence[int], rows: Sequence[memoryview]) -> list[bool]:
        end, checksum = os.fstat(file).st_size, bytearray(WORD)
        return [
            0 < offset < end
            and os.preadv(file, [row, checksum], offset) == len(row) + WORD
            and checksum == xxhash.xxh3_64_digest(row, self._seed + number)
            for number, row, offset in zip(numbers, rows, self._table(file)[numbers].tolist(), strict=True)
        ]

    def _append(self, file: int, numbers: Sequence[int], rows: Sequence[memoryview]) -> None:
        table, end = self._table(file).copy(), max(os.fstat(file).st_size, self._table_bytes)
        there = self._read(file, numbers, [memoryview(bytearray(len(rows[0])))] * len(rows))
        for number, row, found in zip(numbers, rows, there, strict=True):
            if not found:  # Another process may have come first.
                table[number] = end
                end += os.pwritev(file, [row, xxhash.xxh3_64_digest(row, self._seed + number)], end)
        os.pwrite(file, table.tobytes(), 0)

    def _table(self, file: int) -> np.ndarray:
        return np.frombuffer(os.pread(file, self._table_bytes, 0).ljust(self._table_bytes, b"\0"), "<u8")


_say_once = cache(say)
