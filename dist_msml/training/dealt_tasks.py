"""Trains on tasks whose images are dealt over the ranks, or are too many for one pass (gradient caching).

Each rank embeds its images, the features are gathered, and each head runs on one rank. Every rank then gets
its own features' gradients, and takes them through the backbone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_msml.evaluation.runner import TaskRunner
from dist_msml.evaluation.sharing import Deal
from dist_msml.training.division import Division
from dist_msml.training.engines.base import MicroBatch


@dataclass
class DealtTasks:
    runner: TaskRunner
    deal: Deal
    division: Division
    #: This rank's pool rows, and their noise.
    pixels: Tensor
    noise: Tensor | None
    #: The features [tasks, images, d] of this rank's tasks -> their loss and the other metrics.
    heads: Callable[[Tensor], Tensor]
    metrics: int

    def micro_batches(self) -> list[MicroBatch]:
        """Every rank has equally many, and runs the backbone equally often in each."""
        if not self._trains_backbone:
            return [self._through_heads]
        if not self.division.recompute:
            return [self._through_heads, self._through_kept_graph]
        return [self._through_heads, *(partial(self._again, batch) for batch in self._slices)]

    @cached_property
    def _trains_backbone(self) -> bool:
        return any(parameter.requires_grad for parameter in self.runner.method.backbone.parameters())

    @cached_property
    def _slices(self) -> list[slice]:
        share, own = self.deal.tasks * self.deal.images / self.deal.world.size, len(self.pixels)
        count = min(math.ceil(math.ceil(share) / (self.division.micro_batch or math.inf)) or 1, int(share))
        return [slice(own * index // count, own * (index + 1) // count) for index in range(count)]

    def _embed(self, batch: slice) -> Tensor:
        noise = None if self.noise is None else self.noise[batch]
        return self.runner.embed(self.pixels[batch], self.deal.how(self.runner.method.backbone), noise)

    def _through_heads(self) -> Tensor:
        with torch.set_grad_enabled(not self.division.recompute):
            self._own = torch.cat([self._embed(batch) for batch in self._slices])
        self._features = self.deal.gather(self._own).requires_grad_(self._trains_backbone)
        mine = self._features[self.deal.heads]
        return self.heads(mine) if len(mine) else mine.new_zeros(self.metrics, requires_grad=True)

    @cached_property
    def _gradients(self) -> Tensor:
        found = self._features.grad
        return self.deal.scatter(torch.zeros_like(self._features) if found is None else found)

    def _through_kept_graph(self) -> Tensor:
        return self._passing_on(vars(self).pop("_own"), self._gradients)

    def _again(self, batch: slice) -> Tensor:
        gradients = self._gradients[batch]
        return self._passing_on(self._embed(batch), gradients)

    def _passing_on(self, features: Tensor, gradients: Tensor) -> Tensor:
        """Metrics of zero, whose loss has these gradients."""
        product = (features * gradients).sum()
        return F.pad((product - product.detach())[None], (0, self.metrics - 1))
