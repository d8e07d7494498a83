"""Decoded images within a memory budget. The budget decides how they arrive, never which."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dist_msml.data.dataset import Dataset
from dist_msml.settings import DataSettings

READ_BYTES = 16 << 20
WINDOW_BYTES = 64 << 20  # a longer window would only delay the first step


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
            dataset.decoded(split, size=data.resize, channels=data.channels, interpolation=data.interpolation)
            for split in splits
        ]
        self.counts = np.array([entry.count for split in splits for entry in dataset.classes(split)])
        self.shape = (data.resize, data.resize, data.channels)
        self.row_bytes = int(np.prod(self.shape))
        self.budget, self.device = budget, device
        self.fits = len(self) * self.row_bytes <= budget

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
        if self.fits and not once:
            images = self._resident
            for rows in batches:
                picked = images.index_select(0, to_device(rows.ravel(), images.device))
                yield to_device(picked, self.device).view(*rows.shape, *self.shape)
            return
        windows = self._windows(batches)
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(next, windows, None)
            while window := ahead.result():
                ahead = reader.submit(next, windows, None)
                while window:
                    yield to_device(window.pop(0), self.device)

    @cached_property
    def _resident(self) -> Tensor:
        size = len(self) * self.row_bytes
        on_host = self.device.type == "cuda" and size > torch.cuda.mem_get_info(self.device)[0] // 3
        images = torch.empty(
            len(self), *self.shape, dtype=torch.uint8, device="cpu" if on_host else self.device
        )
        stride = max(1, READ_BYTES // self.row_bytes)
        for start in range(0, len(self), stride):
            rows = np.arange(start, min(start + stride, len(self)))
            images[start : start + stride] = torch.from_numpy(self._read(rows))
        return images

    def _windows(self, batches: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
        """Batches, read in groups of half the budget: one group is in use while the next is read."""
        window: list[np.ndarray] = []
        used = 0
        for rows in batches:
            size = rows.size * self.row_bytes
            if window and used + size > min(self.budget // 2, WINDOW_BYTES):
                yield window
                window, used = [], 0
            window.append(self._read(rows.ravel()).reshape(*rows.shape, *self.shape))
            used += max(size, 1 << 16)  # an idle rank's empty batches must not make a window endless
        if window:
            yield window

    def _read(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self.shape), np.uint8)
        start = 0
        for source in self.sources:
            inside = (rows >= start) & (rows < start + len(source))
            if inside.any():
                images[inside] = source.read(rows[inside] - start)
            start += len(source)
        return images
