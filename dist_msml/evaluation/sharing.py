"""Deals the images of some tasks evenly over the ranks, for a method that only adapts its head."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dist_msml.core.world import World
from dist_msml.models.backbone import Backbone
from dist_msml.models.layers import Pass
from dist_msml.models.shared_norm import Span


@dataclass(frozen=True)
class Deal:
    """Of `tasks` tasks of so many images, the first `support` of them labelled. Every rank gets some."""

    tasks: int
    support: int
    images: int
    world: World

    @cached_property
    def mine(self) -> range:
        """This rank's places among the images, which lie task after task."""
        return self.world.share(range(self.tasks * self.images))

    @property
    def heads(self) -> slice:
        """The tasks whose heads this rank runs."""
        share = self.world.share(range(self.tasks))
        return slice(share.start, share.stop)

    def own(self, values: np.ndarray) -> np.ndarray:
        """[tasks, images, ...] -> [len(mine), ...]"""
        return values.reshape(-1, *values.shape[2:])[self.mine.start : self.mine.stop]

    def how(self, backbone: Backbone) -> Pass:
        """For this rank's images. Statistics that belong to a task are summed over the ranks that hold it."""
        if backbone.task_independent:
            return Pass()
        sides, spans = 1 + backbone.transductive, []
        for task in range(self.tasks):
            cuts = task * self.images + np.array([0, self.support, self.images])
            support, query = np.diff(cuts.clip(self.mine.start, self.mine.stop)).tolist()
            spans += [Span(support, sides * task), Span(query, sides * (task + 1) - 1, backbone.transductive)]
        held = [span for span in spans if span.images]
        return Pass("batch", sides * self.tasks, momentum=0.0, sum_ranks=self.world.sum, spans=held)

    @torch.no_grad()
    def gather(self, features: Tensor) -> Tensor:
        """this rank's [len(mine), d] -> all the tasks' [tasks, images, d]"""
        whole = features.new_zeros(self.tasks * self.images, features.shape[1])
        whole[self.mine.start : self.mine.stop] = features
        return self.world.sum(whole).unflatten(0, (self.tasks, self.images))

    def scatter(self, gradients: Tensor) -> Tensor:
        """[tasks, images, d], zero but for this rank's heads -> those of its images, [len(mine), d]"""
        return self.world.sum(gradients).flatten(0, 1)[self.mine.start : self.mine.stop]
