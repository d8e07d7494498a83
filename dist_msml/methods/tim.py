"""TIM: prototypes fine-tuned for the mutual information of the queries and their labels. Transductive.

Boudiaf, Ziko, Rony, Dolz, Piantanida and Ben Ayed, 2020: TIM-GD. The loss is a weighted sum of the support's
cross-entropy, each query's entropy, and minus the entropy of the queries' mean prediction.
"""

from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from dist_msml.methods.fine_tuning import FineTuningSettings, LogitGradient, fine_tuned
from dist_msml.methods.heads import Head, Scores, closeness, cosines, prototypes_of

TINY = 1e-12  # keeps the logarithm of a probability finite


class TIMSettings(FineTuningSettings):
    temperature: PositiveFloat = 15.0
    metric: Literal["euclidean", "cosine"] = "euclidean"
    """How a query is compared with a class's vector."""
    support_weight: NonNegativeFloat = 0.1
    """The weight of the support set's cross-entropy."""
    marginal_weight: NonNegativeFloat = 1.0
    """The weight of the entropy of the queries' mean prediction."""
    conditional_weight: NonNegativeFloat = 0.1
    """The weight of the mean entropy of each query's prediction."""


class TIM(Head):
    settings_type = TIMSettings
    transductive = True
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "lr": (1e-4, 3e-4, 1e-3),
        "temperature": (10.0, 15.0, 30.0),
        "support_weight": (0.1, 1.0),
        "marginal_weight": (0.1, 0.3, 1.0),
    }

    def from_support(self, support: Tensor, members: Tensor) -> Scores:
        scale = self.settings.support_weight / support.shape[1]
        return self._fine_tuned(support, members, support, lambda p: (p - members) * scale)

    def with_queries(self, support: Tensor, members: Tensor, query: Tensor) -> Tensor:
        method, s, q = self.settings, support.shape[1], query.shape[1]

        def gradient(probabilities: Tensor) -> Tensor:
            known = (probabilities[..., :s] - members) * (method.support_weight / s)
            p = probabilities[..., s:]
            each = self.entropy_slope(p) * (method.conditional_weight / q)
            marginal = self.entropy_slope(p.mean(-1, keepdim=True)) * (method.marginal_weight / q)
            weighted = (each - marginal) * p
            return torch.cat([known, weighted.addcmul_(p, weighted.sum(1, keepdim=True), value=-1)], -1)

        return self._fine_tuned(support, members, torch.cat([support, query], 1), gradient)(query)

    def _fine_tuned(
        self, support: Tensor, members: Tensor, images: Tensor, gradient: LogitGradient
    ) -> Scores:
        method, cosine = self.settings, self.settings.metric == "cosine"
        weight = fine_tuned(prototypes_of(support, members), images, gradient, method, cosine)
        if cosine:
            return lambda query: method.temperature * cosines(weight, query)
        return lambda query: method.temperature / 2 * closeness(weight, query)

    def entropy_slope(self, p: Tensor) -> Tensor:
        """The entropy's derivative in each probability, up to a constant, which softmax ignores."""
        return -(p + TINY).log()
