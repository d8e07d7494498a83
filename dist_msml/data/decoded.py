"""Decoded images, cached on disk: a raw file for each shard and size, read by row."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import PIL
import xxhash
from filelock import FileLock, Timeout

from dist_msml.core.errors import UserError
from dist_msml.core.files import atomic_path, cache_dir
from dist_msml.core.workers import parallel_map, progress
from dist_msml.data.images import check_settings, decode_stored, square
from dist_msml.data.manifest import Shard, Split
from dist_msml.data.shards import ShardStore

CACHE_VERSION = 1
"""Raise this when `decode` or `square` would give other pixels."""
CHECKSUM_BYTES = 8


@dataclass(frozen=True)
class Decoding:
    size: int
    channels: int
    interpolation: str

    @property
    def row_bytes(self) -> int:
        return self.size * self.size * self.channels

    def path(self, shard: Shard) -> Path:
        folder = f"v{CACHE_VERSION}-{self.size}x{self.channels}-{self.interpolation}-pillow{PIL.__version__}"
        return cache_dir() / "decoded" / folder / f"{shard.sha256[:32]}.raw"


class DecodedSplit:
    """The images of a split, class by class. It holds no pixels and no open files."""

    def __init__(self, split: Split, rotations: int, decoding: Decoding) -> None:
        self.shape = (decoding.size, decoding.size, decoding.channels)
        self._row_bytes = decoding.row_bytes
        self._rotations = rotations
        self._paths = [decoding.path(shard) for shard in split.shards]
        self._shard_starts = np.cumsum([0] + [shard.count for shard in split.shards])
        self._class_starts = np.cumsum([0] + [c.count for c in split.classes])

    def __len__(self) -> int:
        return int(self._class_starts[-1]) * self._rotations

    def read(self, rows: np.ndarray) -> np.ndarray:
        """uint8 [len(rows), size, size, channels], for rows in any order. Safe from several threads."""
        rows = np.asarray(rows, dtype=np.int64)
        images = np.empty((len(rows), *self.shape), np.uint8)
        if not len(rows):
            return images
        if rows.min() < 0 or rows.max() >= len(self):
            raise IndexError(f"rows {rows.min()} to {rows.max()} of a split that has {len(self)}")
        stored, turns = self._locate(rows)
        shards = np.searchsorted(self._shard_starts, stored, side="right") - 1
        order = np.argsort(shards, kind="stable")
        for targets in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            shard = shards[targets[0]]
            self._read_runs(self._paths[shard], stored[targets] - self._shard_starts[shard], targets, images)
            for turn in range(1, self._rotations):
                turned = targets[turns[targets] == turn]
                images[turned] = np.rot90(images[turned], turn, axes=(1, 2))
        return images

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stored image that each row shows, and by how many quarter turns."""
        classes = np.searchsorted(self._class_starts, rows // self._rotations, side="right") - 1
        starts = self._class_starts[classes]
        turns, within = np.divmod(rows - starts * self._rotations, self._class_starts[classes + 1] - starts)
        return starts + within, turns

    def _read_runs(self, path: Path, sources: np.ndarray, targets: np.ndarray, images: np.ndarray) -> None:
        """images[targets] = file[sources], with one read for each run of neighbours.

        Reading, unlike mapping, leaves the file's pages out of this process's resident memory.
        """
        starts = np.flatnonzero(np.r_[True, (np.diff(sources) != 1) | (np.diff(targets) != 1)])
        runs = np.stack([sources[starts], targets[starts], np.diff(starts, append=len(sources))], axis=1)
        buffer = images.reshape(-1).data
        try:
            with open(path, "rb", buffering=0) as file:
                for source, target, length in (runs * self._row_bytes).tolist():
                    while length:
                        done = os.preadv(file.fileno(), [buffer[target : target + length]], source)
                        if not done:
                            raise EOFError
                        source, target, length = source + done, target + done, length - done
        except (FileNotFoundError, EOFError):
            raise UserError(
                f"cache file {path} was removed or cut while in use. Run the command again."
            ) from None


def decode_split(store: ShardStore, name: str, split: Split, decoding: Decoding) -> None:
    """See that the cache holds a sound file for each shard of `split`."""
    check_settings(decoding.size, decoding.channels, decoding.interpolation)
    shards = [shard for shard in split.shards if not _is_sound(shard, decoding)]
    if not shards:
        return
    with progress(f"decoding {name}", sum(shard.count for shard in shards)) as bar:
        # First take the shards that no other process is decoding; then wait for the rest.
        for wait in (False, True):
            results = parallel_map(partial(_decode_once, store, decoding, wait), shards)
            busy = []
            for shard, done in zip(shards, results, strict=True):
                if done:
                    bar.update(shard.count)
                else:
                    busy.append(shard)
            shards = busy


def _decode_once(store: ShardStore, decoding: Decoding, wait: bool, shard: Shard) -> bool:
    path = decoding.path(shard)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(f"{path}.lock", timeout=-1 if wait else 0):
            if not _is_sound(shard, decoding):
                for abandoned in path.parent.glob(f".{path.name}.*.partial"):
                    abandoned.unlink(missing_ok=True)
                _decode_shard(store, decoding, shard)
    except Timeout:
        return False
    return True


def _decode_shard(store: ShardStore, decoding: Decoding, shard: Shard) -> None:
    """Write the shard's pixels, row after row, and then their checksum."""
    checksum = xxhash.xxh3_64(shard.sha256.encode())
    with atomic_path(decoding.path(shard)) as scratch, scratch.open("wb", buffering=2**20) as file:
        for name, content in store.images(shard):
            pixels = square(
                decode_stored(content, name), decoding.size, decoding.channels, decoding.interpolation
            )
            checksum.update(pixels.data)
            file.write(pixels.data)
        if (count := file.tell() // decoding.row_bytes) != shard.count:
            raise UserError(f"shard {shard.file} holds {count} images, and the manifest lists {shard.count}")
        file.write(checksum.digest())


def _is_sound(shard: Shard, decoding: Decoding) -> bool:
    path, size = decoding.path(shard), shard.count * decoding.row_bytes
    if not path.is_file() or path.stat().st_size != size + CHECKSUM_BYTES:
        return False
    checksum = xxhash.xxh3_64(shard.sha256.encode())
    with path.open("rb") as file:
        for start in range(0, size, 2**18):
            checksum.update(file.read(min(2**18, size - start)))
        return file.read() == checksum.digest()
