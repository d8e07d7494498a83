"""Ghost batch norm (Hoffer et al., 2017): each group of a batch's images is normalised by its own statistics.

The running statistics move once a step, towards the mean of all its groups' statistics. So it does not
matter which rank holds a group, nor in which pass.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_msml.models.moments import affine, moments


def ghost_batch_norm(
    layer: Any,
    x: Tensor,
    groups: Sequence[int],
    counted: bool,
    then: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """`groups` are the sizes of consecutive groups, in images. x may have several rows for each image.

    `then` takes each normalised group before they are joined, which saves copying what a pooling drops.
    """
    if torch.compiler.is_compiling() and len(set(groups)) == 1:
        return then(_all_groups_at_once(layer, x, len(groups), counted))
    cuts = [cut * len(x) // sum(groups) for cut in accumulate(groups, initial=0)]
    pieces = x.split([end - start for start, end in pairwise(cuts)]) if len(groups) > 1 else [x]
    # At momentum 1, PyTorch's kernel leaves a group's mean and variance in its rows. The third row counts it.
    rows = layer.tally.new_ones(len(groups), *layer.tally.shape)
    results = [
        then(F.batch_norm(piece, rows[at, 0], rows[at, 1], layer.weight, layer.bias, True, 1.0, layer.eps))
        for at, piece in enumerate(pieces)
    ]
    if counted:
        layer.tally.add_(rows.sum(0) if len(groups) > 1 else rows[0])
    return torch.cat(results) if len(groups) > 1 else results[0]


def _all_groups_at_once(layer: Any, x: Tensor, groups: int, counted: bool) -> Tensor:
    """Slow as it stands, but it compiles to one reduction, and the rest fuses with the layers that follow."""
    mean, variance = moments(x, groups, None)
    if counted:
        count = x.numel() // mean.numel()
        tally = torch.stack([mean, variance * (count / (count - 1)), torch.ones_like(mean)])
        layer.tally.add_(tally.detach().sum(1))
    return affine(x, *layer.scale_and_shift(mean, variance))


class RunningStatistics:
    """Gives each norm layer a `tally` [3, channels]: its groups' summed means and variances, and a count."""

    def __init__(self, layers: Sequence[Any], momentum: float, sum_ranks: Callable[[Tensor], object]) -> None:
        self.layers, self.momentum, self.sum_ranks = layers, momentum, sum_ranks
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
