"""The features' length: one that is learned, or a limit."""

import math

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from dist_msml.models.transforms.base import FeatureTransform


class Length(FeatureTransform):
    key, setting = "feature_length", (PositiveFloat | None, None)
    summary = "Scales features to a learned length that starts at this."

    def __init__(self, features: int, value: float) -> None:
        super().__init__(features, value)
        self.log_length = nn.Parameter(torch.tensor(math.log(value)))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=-1) * self.log_length.exp()


class Limit(FeatureTransform):
    key, setting = "feature_limit", (PositiveFloat | None, None)
    summary = "In place of `method.feature_length`, shortens features that are longer than this."

    def __init__(self, features: int, value: float) -> None:
        super().__init__(features, value)
        self.limit = value

    def forward(self, features: Tensor) -> Tensor:
        return features * (self.limit / features.norm(dim=-1, keepdim=True).clamp_min(self.limit))
