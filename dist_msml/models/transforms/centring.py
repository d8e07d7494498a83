"""Subtracts the mean feature of the base classes. No query has a part in it, so it is inductive."""

import torch
from torch import Tensor

from dist_msml.models.transforms.base import FeatureTransform


class Centring(FeatureTransform):
    key, setting, fitted = "centre", (bool, False), True
    summary = "Subtracts the mean feature of the base classes."
    mean: Tensor

    def __init__(self, features: int, value: bool) -> None:
        super().__init__(features, value)
        self.register_buffer("mean", torch.zeros(features))

    def forward(self, features: Tensor) -> Tensor:
        return features - self.mean

    def fit(self, features: Tensor, counts: list[int]) -> None:
        self.mean.copy_(features.mean(0))
