"""Logistic regression on features of unit length, the head of RFS. Inductive.

Tian, Wang, Krishnan, Tenenbaum and Isola, 2020. It minimises |W|^2 / 2 + C * (the summed cross-entropy),
with a bias that has no penalty.
"""

from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from dist_msml.methods.heads import Head, Scores, UnitSettings


class LogisticSettings(UnitSettings):
    C: PositiveFloat = 1.0
    """The inverse strength of the L2 penalty."""
    steps: PositiveInt = 100
    """The steps of accelerated gradient descent."""


class Logistic(Head):
    settings_type = LogisticSettings
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {"C": (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)}

    def from_support(self, support: Tensor, members: Tensor) -> Scores:
        # The free bias absorbs a shift, and centred features leave the problem better conditioned.
        centre = support.mean(1, keepdim=True)
        support = support - centre
        mixture, bias = _minimise(support @ support.mT, members, self.settings.C, self.settings.steps)
        weight = mixture @ support
        bias = bias - weight @ centre.mT
        return lambda query: torch.baddbmm(bias, weight, query.mT)


def _minimise(gram: Tensor, members: Tensor, c: float, steps: int) -> tuple[Tensor, Tensor]:
    """Nesterov's method on W = mixture @ support, so that no step has a feature dimension.

    The curvature in W lies between 1 and `steepest`, which gives the step size and the momentum.
    Returns the mixture [tasks, ways, s] and the bias [tasks, ways, 1].
    """
    steepest = 1 + c / 2 * torch.linalg.matrix_norm(gram, keepdim=True)
    momentum = (steepest.sqrt() - 1) / (steepest.sqrt() + 1)
    mixture = ahead = torch.zeros_like(members)
    bias = bias_ahead = torch.zeros_like(members[..., :1])
    for _ in range(steps):
        errors = torch.baddbmm(bias_ahead, ahead, gram).softmax(1) - members
        before, mixture = mixture, ahead - ahead.add(errors, alpha=c) / steepest
        bias_before, bias = bias, bias_ahead - 2 * errors.mean(-1, keepdim=True)  # its curvature is under 1/2
        ahead, bias_ahead = mixture.lerp(before, -momentum), bias.lerp(bias_before, -momentum)
    return mixture, bias
