"""FEAT: the class means attend to each other, and a query takes the nearest result. Inductive.

Ye et al., "Few-Shot Learning via Embedding Adaptation with Set-to-Set Functions", 2020.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from dist_msml.methods.base import Adapted, FeatureMethod, Losses, class_means, query_losses
from dist_msml.models.backbone import Backbone
from dist_msml.models.layers import Pass, Scope, TaskDropout
from dist_msml.models.recomputing import in_force
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings import Settings
from dist_msml.settings.sections import Fraction


class FEATSettings(TransformSettings):
    #: The default is the authors' 64 for ResNet-12.
    temperature: PositiveFloat | None = None
    """Divides the squared distances. By default a tenth of the number of features."""
    contrastive_weight: NonNegativeFloat = 0.01
    """The weight of the contrastive loss."""
    dropout: Fraction = 0.5
    """The dropout rate after attention."""


class SetAttention(nn.Module):
    """One head of self-attention, with a residual and a layer norm."""

    def __init__(self, d: int, dropout: float) -> None:
        super().__init__()
        self.project, self.output = nn.Linear(d, 3 * d, bias=False), nn.Linear(d, d)
        self.norm = nn.LayerNorm(d)
        for layer in (self.project, self.output):
            nn.init.normal_(layer.weight, std=d**-0.5)
        self.dropout = TaskDropout(dropout)
        self.dropout.scope, self.dropout.seed = Scope(), 0  # no layer of a backbone has this seed

    def forward(self, x: Tensor, keys: Tensor | None = None, sets: Tensor | None = None) -> Tensor:
        """x [tasks, n, d]. keys [tasks, n] turn dropout on; with sets [tasks, n], each set is on its own."""
        asking, offering, values = self.project(x).chunk(3, -1)
        scores = asking @ offering.mT / math.sqrt(x.shape[-1])
        if sets is not None:
            scores = scores.masked_fill(sets[..., None] != sets[:, None], -math.inf)
        change = self.output(scores.softmax(-1) @ values).flatten(0, 1)
        with in_force(self.dropout.scope, Pass(keys=None if keys is None else keys.flatten()), len(change)):
            adapted: Tensor = self.norm(x + self.dropout(change).view(x.shape))
        return adapted


class FEAT(FeatureMethod):
    settings_type = FEATSettings
    independent_queries = True
    training_keys = ("contrastive_weight", "dropout")

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self.temperature: float = self.settings.temperature or backbone.features / 10
        self.attention = SetAttention(backbone.features, self.settings.dropout)

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        return FEAT.adapt_to_support(self, support, labels, ways)(query)[None]

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted:
        centres = self.attention(class_means(support, labels, ways).mT).mT
        return lambda query: self._nearness(query, centres)

    def feature_losses(
        self, support: Tensor, labels: Tensor, query: Tensor, answers: Tensor, ways: int, keys: Tensor | None
    ) -> Losses:
        """Adds the contrastive loss: adapted among its own class, an image should be near their mean."""
        support, query = self.feature_transforms(support), self.feature_transforms(query)
        centres = self.attention(
            class_means(support, labels, ways).mT, None if keys is None else keys[:, :ways]
        )
        losses = query_losses(self._nearness(query, centres.mT)[None], answers)
        if not (weight := self.settings.contrastive_weight):
            return losses
        classes = torch.cat([labels, answers], 1)
        adapted = self.attention(torch.cat([support, query], 1), keys, classes)
        contrast = query_losses(self._nearness(adapted, class_means(adapted, classes, ways))[None], classes)
        return losses._replace(by_stage=losses.by_stage + weight * contrast.by_stage)

    def _nearness(self, x: Tensor, centres: Tensor) -> Tensor:
        """Minus the squared distance to centres [tasks, d, ways], but for |x|^2, which softmax ignores."""
        return (2 * x @ centres - centres.square().sum(-2, keepdim=True)) / self.temperature
