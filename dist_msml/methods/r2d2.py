"""R2D2: ridge regression to one-hot labels, solved in closed form and differentiated. Inductive.

Bertinetto et al., "Meta-learning with differentiable closed-form solvers", 2019.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from dist_msml.methods.base import Adapted, FeatureMethod, one_hot
from dist_msml.models.backbone import Backbone
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings import Settings


class R2D2Settings(TransformSettings):
    ridge: PositiveFloat = 50.0
    """The first value of the learned ridge penalty."""
    sharpness: PositiveFloat = 10.0
    """The first value of the learned scale of the logits."""


class R2D2(FeatureMethod):
    settings_type = R2D2Settings
    independent_queries = True

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self.log_ridge = nn.Parameter(torch.tensor(math.log(self.settings.ridge)))
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(self.settings.sharpness)))

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        return R2D2.adapt_to_support(self, support, labels, ways)(query)[None]

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted:
        targets = self.log_sharpness.exp() * one_hot(labels, ways, support.dtype)
        ridge, (s, d) = self.log_ridge.exp(), support.shape[-2:]
        if s <= d:  # Woodbury's identity gives the smaller system
            weight = support.mT @ ridge_solve(support @ support.mT, ridge, targets)
        else:
            weight = ridge_solve(support.mT @ support, ridge, support.mT @ targets)
        return lambda query: query @ weight

    def cures_for_divergence(self) -> list[str]:
        return ["a higher method.ridge"]


def ridge_solve(gram: Tensor, ridge: Tensor, right: Tensor) -> Tensor:
    """(gram + ridge I)^-1 right, or NaN. An LU factorisation or a check would wait for a GPU."""
    identity = torch.eye(gram.shape[-1], dtype=torch.float64, device=gram.device)
    lower, failed = torch.linalg.cholesky_ex(gram + ridge * identity)
    half = torch.linalg.solve_triangular(lower, right.double(), upper=False)
    solution: Tensor = torch.linalg.solve_triangular(lower.mT, half, upper=True)
    return solution.to(gram.dtype).masked_fill(failed[..., None, None] != 0, torch.nan)
