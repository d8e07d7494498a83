"""Decoded images within a memory budget. The budget decides how they arrive, never which."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
import PIL
import torch
from torch import Tensor

from dist_msml.data.dataset import Dataset
from dist_msml.settings import DataSettings

AHEAD_BATCHES = 8  # enough to ride out a slow reply
AHEAD_BYTES = 256 << 20


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and not tensor.is_cuda:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Pool:
    """The images of some splits as uint8 rows [size, size, channels], class by class."""

    def __init__(
        self, dataset: Dataset, splits: Sequence[str], data: DataSettings, budget: int, device: torch.device
    ) -> None:
        assert data.resize and data.interpolation
        self.sources = [
            dataset.decoded(
                split,
                size=data.resize,
                channels=data.channels,
                interpolation=data.interpolation,
                cache_bytes=data.cache_gb * 1e9,
            )
            for split in splits
        ]
        #: What decides the pixels of each row.
        self.identity = (
            dataset.data_hash,
            [entry.hash for split in splits for entry in dataset.stored_classes(split)],
            (data.resize, data.channels, data.interpolation, PIL.__version__),
        )
        self.counts = np.array([entry.count for split in splits for entry in dataset.classes(split)])
        self.families = [family for split in splits for family in dataset.families(split)]
        self.shape = (data.resize, data.resize, data.channels)
        self.row_bytes = int(np.prod(self.shape))
        self.budget, self.device = budget, device
        self.fits = len(self) * self.row_bytes <= budget
        self._held = np.zeros(len(self), bool)  # the rows of `_resident` that have been read

    def __len__(self) -> int:
        return int(self.counts.sum())

    def spread_classes(self, most: int) -> list[np.ndarray]:
        """The rows of each of at most `most` evenly spaced classes."""
        classes = np.linspace(0, len(self.counts) - 1, min(len(self.counts), most)).round().astype(int)
        starts = np.cumsum(self.counts) - self.counts
        return [starts[c] + np.arange(self.counts[c]) for c in classes]

    def stream(self, batches: Iterable[np.ndarray], *, once: bool = False) -> Iterator[Tensor]:
        """For each array of rows, its images on the device: [*rows.shape, size, size, channels].

        `once` says that the rows are not needed again, so that keeping them would gain nothing.
        """
        if once or not self.fits:
            for rows, _, images in self._read_ahead((rows, rows.ravel()) for rows in batches):
                yield to_device(images, self.device).view(*rows.shape, *self.shape)
            return
        resident = self._resident
        for rows, new, images in self._read_ahead(self._not_held(batches)):
            if len(new):
                resident.index_copy_(0, to_device(new, resident.device), to_device(images, resident.device))
                self._held[new] = True
            picked = resident.index_select(0, to_device(rows.ravel(), resident.device))
            yield to_device(picked, self.device).view(*rows.shape, *self.shape)

    @cached_property
    def _resident(self) -> Tensor:
        """Room for every row. Each is filled when a batch first needs it."""
        size = len(self) * self.row_bytes
        on_host = self.device.type == "cuda" and size > torch.cuda.mem_get_info(self.device)[0] // 3
        with torch.inference_mode(False):  # or a later stream, outside that mode, could not fill it
            return torch.empty(
                len(self), *self.shape, dtype=torch.uint8, device="cpu" if on_host else self.device
            )

    def _not_held(self, batches: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each batch, with those of its rows that neither the pool nor an earlier batch has."""
        asked = self._held.copy()
        for rows in batches:
            new = np.unique(rows[~asked[rows]]).astype(np.int64)
            asked[new] = True
            yield rows, new

    def _read_ahead(
        self, batches: Iterator[tuple[np.ndarray, np.ndarray]]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Add to each (rows, wanted) the images of `wanted`. Threads read several batches at once."""
        if (first := next(batches, None)) is None:
            return
        current = (*first, self._read(first[1]))  # alone, so that the first step starts soon
        room, nothing = min(self.budget, AHEAD_BYTES) // self.row_bytes, current[2][:0].copy()
        ahead: deque[tuple[np.ndarray, np.ndarray, Future[np.ndarray] | None]] = deque()
        readers = ThreadPoolExecutor(AHEAD_BATCHES)
        try:
            upcoming = next(batches, None)
            while True:
                while upcoming and len(ahead) < AHEAD_BATCHES:
                    rows, wanted = upcoming
                    if ahead and len(current[1]) + sum(len(batch[1]) for batch in ahead) + len(wanted) > room:
                        break
                    ahead.append((rows, wanted, readers.submit(self._read, wanted) if len(wanted) else None))
                    upcoming = next(batches, None)
                yield current
                if not ahead:
                    return
                rows, wanted, reading = ahead.popleft()
                current = rows, wanted, reading.result() if reading else nothing
        finally:
            readers.shutdown(wait=False, cancel_futures=True)

    def _read(self, rows: np.ndarray) -> np.ndarray:
        if len(self.sources) == 1:
            return self.sources[0].read(rows)
        images = np.empty((len(rows), *self.shape), np.uint8)
        start = 0
        for source in self.sources:
            inside = (rows >= start) & (rows < start + len(source))
            if inside.any():
                images[inside] = source.read(rows[inside] - start)
            start += len(source)
        return images
