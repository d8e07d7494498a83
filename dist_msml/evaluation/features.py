"""Features computed once for each image, for backbones whose features do not depend on the task."""

import copy
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import tee
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dist_msml.core.files import cache_dir
from dist_msml.core.world import World
from dist_msml.data.augment import ROTATIONS, Transform, rotate
from dist_msml.data.pool import Pool, to_device
from dist_msml.evaluation.feature_cache import FeatureCache
from dist_msml.models.backbone import Backbone
from dist_msml.settings import DataSettings

EVEN_RANKS = 8  # so many ranks, or a divisor, get equally many batches
BETWEEN_MESSAGES = 256  # images that a rank embeds before it waits for the others
RECALLED_BYTES = 32 << 20  # of cached features in one message


def images_at_once(backbone: Backbone, world: World) -> int:
    """On a CPU, Winograd's convolution transforms its filters for each batch, which a larger one repays."""
    fewest = 32 if world.device.type == "cpu" and not world.bf16 else 8
    return min(max(fewest, world.work_bytes // backbone.activation_bytes), 1024)


class FeatureBank:
    """The features of the pool rows that appear in `wanted`. The ranks share the work and the result.

    Row r + k len(pool) is image r rotated by k times 90 degrees. With `keep`, the features are read from the
    cache on disk and added to it.
    """

    def __init__(
        self,
        backbone: Backbone,
        pool: Pool,
        wanted: Iterable[np.ndarray],
        data: DataSettings,
        world: World,
        check_stop: Callable[[], None] = lambda: None,
        keep: bool = True,
    ) -> None:
        needed = np.zeros(ROTATIONS * len(pool), bool)
        for rows in wanted:
            needed[rows] = True
            if needed[: len(pool)].all():
                break
        self.places, self.world, self.budget = np.cumsum(needed) - 1, world, pool.budget // 2
        self.features = _allocate(int(needed.sum()), backbone.features, self.budget, world.device)
        rows, cache = np.flatnonzero(needed), None
        if keep and data.cache_gb and backbone.definition and not self.features.is_meta:
            cache = FeatureCache(backbone, pool, data, world)
            rows = self._recall(cache, rows)
        self._fill(backbone, pool, rows, Transform(data, world.device), check_stop, cache)

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        """rows [...] -> features [..., d]"""
        picked = self.features.index_select(0, to_device(self.places[rows.ravel()], self.features.device))
        return to_device(picked, self.world.device).unflatten(0, rows.shape)

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """As `Pool.stream`, with features in place of pixels."""
        return (self[rows] for rows in batches)

    def mapped(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """A bank of transform(features), which must treat each image by itself and keep their width."""
        bank, span = copy.copy(self), max(1, RECALLED_BYTES // (32 * self.features.shape[1]))
        bank.features = _allocate(len(self.features), self.features.shape[1], self.budget, self.world.device)
        for target, some in zip(bank.features.split(span), self.features.split(span), strict=True):
            target.copy_(transform(some.to(self.world.device)))
        return bank

    def _recall(self, cache: FeatureCache, rows: np.ndarray) -> np.ndarray:
        """Take what rank 0 has on disk, since the ranks may share no cache. Return the rows that it lacks."""
        world, missing = self.world, [rows[:0]]
        span = max(1, RECALLED_BYTES // (4 * self.features.shape[1]))
        for start in range(0, len(rows), span):
            some, target = rows[start : start + span], self.features[start : start + span]
            block = torch.zeros(target.shape)
            found = world.from_leader(partial(cache.read, some, block))
            if found.any():
                target.copy_(world.sum(block.to(world.device)))
            missing.append(some[~found])
        return np.concatenate(missing)

    @torch.no_grad()
    def _fill(
        self,
        backbone: Backbone,
        pool: Pool,
        rows: np.ndarray,
        transform: Transform,
        check_stop: Callable[[], None],
        cache: FeatureCache | None,
    ) -> None:
        # Rounding may depend on a batch's size. So all are equally large, whatever the budget, the number of
        # ranks and the rows that are wanted or cached, and the last is filled up with repeats.
        world, eighth = self.world, -(-len(pool) // EVEN_RANKS)
        size = -(-eighth // -(-eighth // images_at_once(backbone, world)))
        stride = size * world.size
        mine = range(size * world.rank, len(rows), stride)
        ahead, padded = tee(np.resize(rows[at : at + size], size) for at in mine)
        pixels = pool.stream((some % len(pool) for some in ahead), once=True)
        batches = (rotate(images, some // len(pool)) for images, some in zip(pixels, padded, strict=True))
        span = stride * max(1, BETWEEN_MESSAGES // size)
        with world.progress("embed", len(rows), "image", quiet=True) as bar:
            for start in range(0, len(rows), span):
                check_stop()
                some = rows[start : start + span]
                block = torch.zeros(len(some), self.features.shape[1], device=world.device)
                for at in range(size * world.rank, len(block), stride):
                    with world.autocast():
                        block[at : at + size] = backbone(transform(next(batches)))[: len(block) - at]
                block = world.sum(block).to(self.features.device)
                self.features.index_copy_(0, to_device(self.places[some], block.device), block)
                if cache and world.leader:
                    cache.add(some, block)
                bar.update(len(block))


def _allocate(count: int, features: int, budget: int, device: torch.device) -> Tensor:
    if 4 * count * features <= budget:
        return torch.empty(count, features, device=device)
    # Past the budget they lie in a file without a name, which the system pages in and out.
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_dir()) as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=(count, features)))
