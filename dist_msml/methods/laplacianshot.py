"""LaplacianShot: near prototypes, and the same label for neighbouring queries. Transductive.

Ziko, Dolz, Granger and Ben Ayed, 2020. The prototypes are BD-CSPN's.
"""

from typing import Any, ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from dist_msml.methods.bd_cspn import BDCSPNSettings, rectified, rectified_alone
from dist_msml.methods.heads import Head, Scores, closeness, lengths


class LaplacianShotSettings(BDCSPNSettings):
    pseudo_labels: PositiveInt | None = None
    neighbours: PositiveInt = 2
    """How many nearest queries each query is tied to."""
    laplacian_weight: NonNegativeFloat = 0.7
    """The strength of those ties."""
    steps: NonNegativeInt = 20
    """The rounds of updating the labels."""


class LaplacianShot(Head):
    settings_type = LaplacianShotSettings
    transductive = True
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "neighbours": (2, 4, 9),
        "laplacian_weight": (0.1, 0.3, 0.5, 0.7, 1.0),
        "temperature": (1.0, 10.0),
        "shift": ("always", "never"),
    }

    def from_support(self, support: Tensor, members: Tensor) -> Scores:
        prototypes = rectified_alone(support, members, self.settings)
        return lambda query: closeness(prototypes, query)

    def with_queries(self, support: Tensor, members: Tensor, query: Tensor) -> Tensor:
        method = self.settings
        prototypes, dots, _ = rectified(support, members, query, method)
        scores = nearness = 2 * dots - lengths(prototypes).square()
        graph = _neighbours(query, method.neighbours)
        for _ in range(method.steps):
            scores = torch.baddbmm(nearness, scores.softmax(1), graph, alpha=method.laplacian_weight)
        return scores


def _neighbours(query: Tensor, count: int) -> Tensor:
    """[tasks, q, q], with ones in each query's column for the `count` others that are nearest to it."""
    scores = query @ query.mT
    scores -= scores.diagonal(dim1=1, dim2=2)[:, None] / 2
    scores.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
    graph = torch.zeros_like(scores)
    for _ in range(min(count, query.shape[1] - 1)):  # for a few neighbours, faster than `topk`
        nearest = scores.max(-1, keepdim=True).indices
        scores.scatter_(-1, nearest, -torch.inf)
        graph.scatter_(1, nearest.mT, 1.0)
    return graph
