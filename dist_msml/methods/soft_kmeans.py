"""Soft k-means: class means that also take in the queries, each by its probability. Transductive.

Ren et al., 2018, with the queries as the unlabelled images.
"""

from typing import Any, ClassVar

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from dist_msml.methods.heads import CentredSettings, Head, Scores, closeness, prototypes_of


class SoftKMeansSettings(CentredSettings):
    steps: NonNegativeInt = 10
    """How often the class means are updated."""
    temperature: PositiveFloat = 10.0
    """Multiplies the scores, so a higher one makes the probabilities sharper."""


class SoftKMeans(Head):
    settings_type = SoftKMeansSettings
    transductive = True
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "steps": (1, 3, 10, 30),
        "temperature": (5.0, 10.0, 20.0, 40.0),
    }

    def from_support(self, support: Tensor, members: Tensor) -> Scores:
        prototypes = prototypes_of(support, members)
        return lambda query: self.settings.temperature * closeness(prototypes, query)

    def with_queries(self, support: Tensor, members: Tensor, query: Tensor) -> Tensor:
        scores = self.from_support(support, members)(query)
        for _ in range(self.settings.steps):
            prototypes = soft_means(support, members, query, scores.softmax(1))
            scores = self.settings.temperature * closeness(prototypes, query)
        return scores


def soft_means(support: Tensor, members: Tensor, query: Tensor, shares: Tensor) -> Tensor:
    """The class means [tasks, ways, d], with each query counted by its shares [tasks, ways, q]."""
    mass = members.sum(-1, keepdim=True) + shares.sum(-1, keepdim=True)
    return torch.baddbmm(members / mass @ support, shares / mass, query)
