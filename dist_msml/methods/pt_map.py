"""PT-MAP: soft k-means that gives every class an equal share of the queries. Transductive.

Hu, Gripon and Pateux, 2021. The shares are an optimal transport plan, on square roots of the features.
"""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from dist_msml.methods.heads import Head, Scores, UnitSettings, closeness, lengths, prototypes_of
from dist_msml.methods.soft_kmeans import soft_means


class PTMAPSettings(UnitSettings):
    feature_power: PositiveFloat | None = 0.5
    centre_task: bool = True
    """Centres the support and the queries, each on its own mean."""
    steps: NonNegativeInt = 20
    """How often the class means are updated."""
    lr: Annotated[float, Field(gt=0, le=1)] = 0.2
    """How far they move each time."""
    temperature: PositiveFloat = 10.0
    """Multiplies the scores, so a higher one makes the probabilities sharper."""
    sinkhorn_steps: PositiveInt = 30
    """Sinkhorn's iterations in each update."""


class PTMAP(Head):
    settings_type = PTMAPSettings
    transductive = True
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "steps": (5, 10, 20, 30),
        "lr": (0.1, 0.2, 0.4),
        "temperature": (5.0, 10.0, 20.0),
    }

    def from_support(self, support: Tensor, members: Tensor) -> Scores:
        centre = support.mean(1, keepdim=True)
        prototypes = prototypes_of(self._centred(support, centre), members)
        return lambda query: self.settings.temperature * closeness(prototypes, self._centred(query, centre))

    def with_queries(self, support: Tensor, members: Tensor, query: Tensor) -> Tensor:
        method, share = self.settings, query.shape[1] / members.shape[1]
        support, query = (self._centred(part, part.mean(1, keepdim=True)) for part in (support, query))
        prototypes, offsets = prototypes_of(support, members), torch.zeros_like(members[..., :1])
        for step in range(method.steps + 1):
            scores = method.temperature * closeness(prototypes, query) + offsets
            for _ in range(method.sinkhorn_steps):
                # Sinkhorn's two scalings, in logarithms. The next plan starts from this one's offsets.
                excess = (scores.softmax(1).sum(-1, keepdim=True) / share).clamp_min(1e-12).log()
                scores, offsets = scores - excess, offsets - excess
            if step < method.steps:
                means = soft_means(support, members, query, scores.softmax(1))
                prototypes = prototypes.lerp(means, method.lr)
        return scores

    def _centred(self, images: Tensor, centre: Tensor) -> Tensor:
        if not self.settings.centre_task:
            return images
        images = images - centre
        return images / lengths(images)
