"""Ghost batch norm (Hoffer et al., 2017): each group of a batch's images is normalised by its own statistics.

The running statistics move once a step, towards the mean of all its groups' statistics. So it does not
matter which rank holds a group, nor in which pass.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def ghost_batch_norm(layer: Any, x: Tensor, groups: Sequence[int], counted: bool) -> Tensor:
    """`groups` are the sizes of consecutive groups, in images. x may have several rows for each image."""
    cuts = [cut * len(x) // sum(groups) for cut in accumulate(groups, initial=0)]
    pieces = x.split([end - start for start, end in pairwise(cuts)]) if len(groups) > 1 else [x]
    # At momentum 1, PyTorch's kernel leaves a group's mean and variance in its rows. The third row counts it.
    rows = [[torch.ones_like(layer.running_mean) for _ in range(3)] for _ in pieces]
    results = [
        F.batch_norm(piece, mean, variance, layer.weight, layer.bias, True, 1.0, layer.eps)
        for piece, (mean, variance, _) in zip(pieces, rows, strict=True)
    ]
    if counted:
        layer.tally += torch.stack([row for three in rows for row in three]).unflatten(0, (-1, 3)).sum(0)
    return torch.cat(results) if len(results) > 1 else results[0]


class RunningStatistics:
    """Gives each norm layer a `tally` [3, channels]: its groups' summed means and variances, and a count."""

    def __init__(
        self, layers: Sequence[nn.Module], momentum: float, sum_ranks: Callable[[Tensor], object]
    ) -> None:
        self.layers: Sequence[Any] = layers
        self.momentum, self.sum_ranks = momentum, sum_ranks
        for layer in self.layers:
            layer.register_buffer("tally", layer.running_mean.new_zeros(3, len(layer.running_mean)), False)

    @torch.no_grad()
    def move(self) -> None:
        """Every rank calls this once a step. A layer that did not run keeps its statistics."""
        tallies = [layer.tally for layer in self.layers]
        total = torch.cat(tallies, 1)
        self.sum_ranks(total)
        running = [getattr(layer, name) for name in ("running_mean", "running_var") for layer in self.layers]
        old = torch.cat(running).view(2, -1)
        new = old.lerp(total[:2] / total[2].clamp_min(1), self.momentum * total[2].clamp_max(1))
        torch._foreach_copy_(running, new.flatten().split([len(row) for row in running]))
        torch._foreach_zero_(tallies)
