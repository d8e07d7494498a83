"""Muon (Jordan et al., 2024) for filters that a batch norm follows.

PyTorch's own takes only matrices, and always computes in bf16, which most CPUs emulate very slowly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dist_msml.core.world import World
from dist_msml.training.engines.base import Layout

MOMENTUM = 0.8
ITERATIONS = 3
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315  # Muon's polynomial, which lifts small singular values fast


class Muon(torch.optim.Optimizer):
    """Steps each filter along its Nesterov momentum, with that matrix's singular values evened out.

    The norm cancels a filter's scale, so the scale is held fixed, and takes the place of weight decay.
    With `keep_scale` it is held where it stands, since frozen statistics do not cancel it.
    Each rank steps its share of the filters. All keep every momentum, so any rank can write a checkpoint.
    """

    def __init__(
        self, filters: Sequence[nn.Parameter], lr: float, world: World | None = None, keep_scale: bool = False
    ) -> None:
        super().__init__(filters, {"lr": lr})
        self.world, self.keep_scale = world or World(filters[0].device), keep_scale
        self.shares = [Layout(share) for share in deal(filters, self.world.size)]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        lr = group["params"][0].new_ones(()) * group["lr"]  # in a CUDA graph, the learning rate is a tensor
        for weight in group["params"]:
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            torch.add(weight.grad, state["momentum_buffer"], alpha=MOMENTUM, out=state["momentum_buffer"])
        for weight in self.shares[self.world.rank].parameters:
            assert weight.grad is not None
            direction = weight.grad.add(self.state[weight]["momentum_buffer"], alpha=MOMENTUM).movedim(1, -1)
            with self.world.autocast():
                move = even_out(direction.flatten(1)).reshape(direction.shape).movedim(-1, 1)
            norm = weight.norm()
            weight.mul_(len(weight) ** 0.5 / norm).addcmul_(move, lr, value=-1)
            if self.keep_scale:
                weight.mul_(norm / weight.norm())
        if self.world.size > 1:
            self._exchange(group["params"][0].new_zeros(max(share.size for share in self.shares)))

    def _exchange(self, message: Tensor) -> None:
        own = self.shares[self.world.rank]
        for view, weight in zip(own.views(message), own.parameters, strict=True):
            view.copy_(weight)
        for share, row in zip(self.shares, self.world.gather(message), strict=True):
            if share is not own:
                for weight, view in zip(share.parameters, share.views(row), strict=True):
                    weight.copy_(view)


def deal(filters: Sequence[nn.Parameter], ranks: int) -> list[list[nn.Parameter]]:
    """Each rank's filters: the dearest first, each to the rank with the least work so far."""

    def work(weight: Tensor) -> int:
        short, long = sorted((len(weight), weight.shape[1:].numel()))
        return short**2 * (2 * long + short)

    shares: list[list[nn.Parameter]] = [[] for _ in range(ranks)]
    for weight in sorted(filters, key=work, reverse=True):
        min(shares, key=lambda share: sum(map(work, share))).append(weight)
    return shares


def even_out(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the smallest singular values brought near 1."""
    if len(matrix) > matrix.shape[1]:
        return even_out(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC)
        matrix = torch.addmm(matrix, factor, matrix, beta=LINEAR)
    return matrix
