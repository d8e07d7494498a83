"""Decoded images by row. Each is read from its shard when first asked for, and then from the cache."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import PIL

from dist_msml.core.workers import Workers
from dist_msml.data.cache import Cache, RowFile
from dist_msml.data.images import check_settings, decode_stored, square
from dist_msml.data.index import ENTRY
from dist_msml.data.manifest import Shard, Split
from dist_msml.data.shards import Place, ShardStore

CACHE_VERSION = 2
"""Raise this when `decode_stored` or `square` would give other pixels."""
JOB_IMAGES, JOB_INDEXES = 256, 32


@dataclass(frozen=True)
class Decoding:
    size: int
    channels: int
    interpolation: str

    def file(self, cache: Cache, shard: Shard) -> RowFile:
        folder = f"v{CACHE_VERSION}-{self.size}x{self.channels}-{self.interpolation}-pillow{PIL.__version__}"
        return RowFile(cache, f"decoded/{folder}/{shard.sha256[:32]}.raw", shard.count)


class DecodedSplit:
    """The images of a split, class by class. It holds no pixels and no open files."""

    def __init__(
        self, store: ShardStore, split: Split, rotations: int, decoding: Decoding, workers: Workers
    ) -> None:
        check_settings(decoding.size, decoding.channels, decoding.interpolation)
        self.shape = (decoding.size, decoding.size, decoding.channels)
        self._store, self._decoding, self._workers = store, decoding, workers
        self._rotations, self._shards = rotations, split.shards
        self._files = [decoding.file(store.cache, shard) for shard in split.shards]
        self._shard_starts = np.cumsum([0] + [shard.count for shard in split.shards])
        self._class_starts = np.cumsum([0] + [c.count for c in split.classes])
        self._indexes: dict[int, np.ndarray] = {}
        self._indexing = threading.Lock()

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
        stored, rotations = self._locate(rows)
        missed = np.flatnonzero(~self._read_cached(stored, images))
        if len(missed):
            wanted, which = np.unique(stored[missed], return_inverse=True)
            load = partial(_load, self._store, self._decoding)
            loaded = self._workers.run(load, self._places(wanted), JOB_IMAGES)
            for target, source in zip(missed, which, strict=True):
                images[target] = loaded[source]
        for k in range(1, self._rotations):
            images[rotations == k] = np.rot90(images[rotations == k], k, axes=(1, 2))
        return images

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stored image that each row shows, and its rotation in multiples of 90 degrees."""
        classes = np.searchsorted(self._class_starts, rows // self._rotations, side="right") - 1
        starts = self._class_starts[classes]
        counts = self._class_starts[classes + 1] - starts
        rotations, within = np.divmod(rows - starts * self._rotations, counts)
        return starts + within, rotations

    def _by_shard(self, stored: np.ndarray) -> Iterator[tuple[int, np.ndarray, list[int]]]:
        """Each shard that `stored` touches, at which positions, and those images' numbers in the shard."""
        shards = np.searchsorted(self._shard_starts, stored, side="right") - 1
        order = np.argsort(shards, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1):
            shard = int(shards[positions[0]])
            yield shard, positions, (stored[positions] - self._shard_starts[shard]).tolist()

    def _read_cached(self, stored: np.ndarray, images: np.ndarray) -> np.ndarray:
        found, flat = np.empty(len(stored), bool), images.reshape(len(stored), -1)
        for shard, positions, numbers in self._by_shard(stored):
            found[positions] = self._files[shard].read(numbers, [flat[at].data for at in positions.tolist()])
        return found

    def _places(self, stored: np.ndarray) -> list[Place]:
        groups = list(self._by_shard(stored))
        with self._indexing:
            new = [shard for shard, _, _ in groups if shard not in self._indexes]
            indexes = self._workers.run(self._store.indexes, [self._shards[s] for s in new], JOB_INDEXES)
            for shard, index in zip(new, indexes, strict=True):
                self._indexes[shard] = np.frombuffer(index, ENTRY)
        return [
            Place(self._shards[shard], number, *fields)
            for shard, _, numbers in groups
            for number, fields in zip(numbers, self._indexes[shard][numbers].tolist(), strict=True)
        ]


def _load(store: ShardStore, decoding: Decoding, places: Sequence[Place]) -> list[np.ndarray]:
    """Read and decode some images, and leave them in the cache."""
    images: list[np.ndarray] = []
    contents = iter(store.read(places))
    for shard, group in groupby(places, lambda place: place.shard):
        numbers = [place.number for place in group]
        for number in numbers:
            image = decode_stored(next(contents), f"image {number} of shard {shard.file}")
            images.append(square(image, decoding.size, decoding.channels, decoding.interpolation))
        rows = [pixels.reshape(-1).data for pixels in images[-len(numbers) :]]
        decoding.file(store.cache, shard).add(numbers, rows)
    return images
