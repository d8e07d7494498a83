"""Features computed once for each image, for backbones whose features do not depend on the task."""

import tempfile
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from dist_msml.core.files import cache_dir
from dist_msml.core.world import World
from dist_msml.data.augment import Transform
from dist_msml.data.pool import Pool, to_device
from dist_msml.models.backbone import Backbone
from dist_msml.settings import DataSettings

EVEN_RANKS = 8  # so many ranks, or a divisor, get equally many batches
BETWEEN_MESSAGES = 256  # images that a rank embeds before it waits for the others


def images_at_once(backbone: Backbone, world: World) -> int:
    return min(max(8, world.work_bytes // backbone.activation_bytes), 1024)


class FeatureBank:
    """The features of the pool rows that appear in `wanted`. The ranks share the work and the result."""

    def __init__(
        self,
        backbone: Backbone,
        pool: Pool,
        wanted: Iterable[np.ndarray],
        data: DataSettings,
        world: World,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        needed = np.zeros(len(pool), bool)
        for rows in wanted:
            needed[rows] = True
            if needed.all():
                break
        self.places, self.world = np.cumsum(needed) - 1, world
        self.features = _allocate(int(needed.sum()), backbone.features, pool.budget // 2, world.device)
        self._fill(backbone, pool, np.flatnonzero(needed), Transform(data, world.device), check_stop)

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        """rows [...] -> features [..., d]"""
        picked = self.features.index_select(0, to_device(self.places[rows.ravel()], self.features.device))
        return to_device(picked, self.world.device).unflatten(0, rows.shape)

    def stream(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """As `Pool.stream`, with features in place of pixels."""
        return (self[rows] for rows in batches)

    @torch.no_grad()
    def _fill(
        self,
        backbone: Backbone,
        pool: Pool,
        rows: np.ndarray,
        transform: Transform,
        check_stop: Callable[[], None],
    ) -> None:
        # A batch is the same whatever the budget and the number of ranks, and so are its features.
        world, eighth = self.world, -(-len(rows) // EVEN_RANKS)
        size = -(-eighth // -(-eighth // images_at_once(backbone, world)))
        stride = size * world.size
        mine = range(size * world.rank, len(rows), stride)
        batches = pool.stream((rows[at : at + size] for at in mine), once=True)
        span = stride * max(1, BETWEEN_MESSAGES // size)
        with world.progress("embed", len(rows), "image", quiet=True) as bar:
            for start in range(0, len(rows), span):
                check_stop()
                target = self.features[start : start + span]
                block = torch.zeros(target.shape, device=world.device)
                for at in range(size * world.rank, len(block), stride):
                    with world.autocast():
                        block[at : at + size] = backbone(transform(next(batches)))
                target.copy_(world.sum(block))
                bar.update(len(block))


def _allocate(count: int, features: int, budget: int, device: torch.device) -> Tensor:
    if 4 * count * features <= budget:
        return torch.empty(count, features, device=device)
    # Past the budget they lie in a file without a name, which the system pages in and out.
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_dir()) as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=(count, features)))
