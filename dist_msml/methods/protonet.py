"""Prototypical networks: the nearest class mean, with no inner loop.

With `method.metric=cosine` this is "cosine to the class means". Inductive unless `model.norm` is `batch`.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_msml.methods.base import FeatureMethod, class_means
from dist_msml.models.backbone import Backbone
from dist_msml.settings import Settings


class ProtoNet(FeatureMethod):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        if self.settings.metric == "cosine":
            self.log_sharpness = nn.Parameter(torch.tensor(math.log(10.0)))

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        if self.settings.metric == "cosine":
            return (self.log_sharpness.exp() * cosine_to_means(support, labels, query, ways))[None]
        means = class_means(support, labels, ways)
        # Minus the squared distance, without the query's own length, which softmax ignores.
        return (2 * query @ means - means.square().sum(-2, keepdim=True))[None]


def cosine_to_means(support: Tensor, labels: Tensor, query: Tensor, ways: int) -> Tensor:
    """[tasks, q, ways]: each query's cosine to each class's mean of unit-length support features."""
    means = class_means(F.normalize(support, dim=-1), labels, ways)
    return F.normalize(query, dim=-1) @ F.normalize(means, dim=-2)
