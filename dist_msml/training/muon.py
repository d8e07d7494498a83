"""Muon (Jordan et al., 2024) for filters that a batch norm follows.

PyTorch's own takes only matrices, and computes in bf16, which most CPUs emulate very slowly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

MOMENTUM = 0.8
ITERATIONS = 3
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315  # Muon's polynomial, which lifts small singular values fast


class Muon(torch.optim.Optimizer):
    """Steps each filter along its Nesterov momentum, with that matrix's singular values evened out.

    The norm cancels a filter's scale, so the scale is held fixed, and takes the place of weight decay.
    """

    def __init__(self, filters: Sequence[nn.Parameter], lr: float) -> None:
        super().__init__(filters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                momentum = state["momentum_buffer"].mul_(MOMENTUM).add_(weight.grad)
                direction = weight.grad.add(momentum, alpha=MOMENTUM).movedim(1, -1)
                move = even_out(direction.flatten(1)).reshape(direction.shape).movedim(-1, 1)
                weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(move, alpha=group["lr"])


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
