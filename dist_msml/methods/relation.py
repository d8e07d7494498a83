"""Relation Networks: a small network scores each pair of a class's and a query's feature maps. Inductive.

Sung et al., "Learning to Compare: Relation Network for Few-Shot Learning", 2018. Each pair is normalised by
its own statistics, where the paper's batch norm would tie the queries to each other.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from dist_msml.methods.base import Adapted, FeatureMethod, Losses, class_means, one_hot, query_losses
from dist_msml.models.backbone import Backbone
from dist_msml.settings import MethodSettings, Settings


class RelationSettings(MethodSettings):
    width: PositiveInt = 64
    """The relation module's channels."""
    hidden: PositiveInt = 8
    """Its hidden units."""


class RelationNetwork(FeatureMethod):
    """Its logits are those of the paper's relation scores, before their sigmoid."""

    settings_type = RelationSettings
    independent_queries = True
    spatial = True

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        (rows, columns, channels), width = backbone.map_shape, self.settings.width
        # Its input is a class's channels, then a query's.
        self.pair = nn.Conv2d(2 * channels, width, 3, padding=1, bias=False)
        self.score = nn.Sequential(
            *_norm_and_pool(width),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            *_norm_and_pool(width),
            nn.Flatten(),
            nn.Linear(width * math.ceil(rows / 4) * math.ceil(columns / 4), self.settings.hidden),
            nn.ReLU(),
            nn.Linear(self.settings.hidden, 1),
        )

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        return RelationNetwork.adapt_to_support(self, support, labels, ways)(query)[None]

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted:
        # The first convolution is linear, so each map is filtered once, and not once for every pair.
        for_classes, for_queries = self.pair.weight.chunk(2, 1)
        classes = self._filtered(class_means(support, labels, ways).mT, for_classes)

        def logits(query: Tensor) -> Tensor:
            queries = self._filtered(query, for_queries)
            # Class by class, so that scoring needs no more memory for more ways.
            pairs = ((queries + one).flatten(0, 1).movedim(-1, 1) for one in classes.split(1, 1))
            return torch.cat([self.score(maps) for maps in pairs], -1).unflatten(0, query.shape[:2])

        return logits

    def feature_losses(
        self, support: Tensor, labels: Tensor, query: Tensor, answers: Tensor, ways: int, keys: Tensor | None
    ) -> Losses:
        """The paper regresses each score to 1 for the right class, and to 0 for the others."""
        logits = self.from_features(support, labels, query, ways, [1])
        errors = (logits.sigmoid() - one_hot(answers, ways, logits.dtype)).square()
        return query_losses(logits, answers)._replace(by_stage=errors.mean((2, 3)))

    def _filtered(self, features: Tensor, weight: Tensor) -> Tensor:
        """[tasks, n, d] -> [tasks, n, rows, columns, width]"""
        maps = features.reshape(-1, *self.backbone.map_shape).movedim(-1, 1)
        return F.conv2d(maps, weight, padding=1).movedim(1, -1).unflatten(0, features.shape[:2])


def _norm_and_pool(width: int) -> list[nn.Module]:
    return [nn.GroupNorm(1, width), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
