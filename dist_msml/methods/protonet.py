"""Prototypical networks: the nearest class mean, with no inner loop.

With `method.metric=cosine` this is "cosine to the class means". Inductive unless `model.norm` is `batch`.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from dist_msml.methods.base import Adapted, FeatureMethod, cosine_head
from dist_msml.methods.heads import closeness, memberships, prototypes_of
from dist_msml.models.backbone import Backbone
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings import Settings


class ProtoNetSettings(TransformSettings):
    metric: Literal["cosine", "euclidean"] = "cosine"
    """How a query is compared with a class's mean."""


class ProtoNet(FeatureMethod):
    settings_type = ProtoNetSettings
    independent_queries = True
    usable_untrained = ("log_sharpness",)
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {"metric": ("cosine", "euclidean")}

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        if self.settings.metric == "cosine":
            self.log_sharpness = nn.Parameter(torch.tensor(math.log(10.0)))

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        return ProtoNet.adapt_to_support(self, support, labels, ways)(query)[None]

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted:
        if self.settings.metric == "cosine":
            cosine = cosine_head(support, labels, ways)
            return lambda query: self.log_sharpness.exp() * cosine(query)
        prototypes = prototypes_of(support, memberships(labels, ways, support.dtype))
        return lambda query: closeness(prototypes, query).mT
