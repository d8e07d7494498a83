"""A learned power of each feature. Below 1, it lets the small features count beside the few large ones."""

import math

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from dist_msml.models.transforms.base import FeatureTransform


class Power(FeatureTransform):
    key, setting = "feature_power", (PositiveFloat | None, None)
    summary = "Raises each feature's size to a learned power that starts at this, and keeps its sign."

    def __init__(self, features: int, value: float) -> None:
        super().__init__(features, value)
        self.log_power = nn.Parameter(torch.tensor(math.log(value)))

    def forward(self, features: Tensor) -> Tensor:
        return signed_power(features, self.log_power.exp())


def signed_power(features: Tensor, power: Tensor) -> Tensor:
    """Raises each feature's size to this power. Near zero it is linear, so that its gradient is finite."""
    size = features.abs()
    floor = (0.01 * size.mean(-1, keepdim=True)).clamp_min(1e-12)
    return features * (size + floor) ** (power - 1)
