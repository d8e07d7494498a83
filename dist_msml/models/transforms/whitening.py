"""Damps the directions in which the images of one class differ, such as pose and background.

They are much the same for novel classes, so they can be measured on the base classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_msml.models.transforms.base import FeatureTransform

# Both were chosen on DINOv2-S features of mini-ImageNet's training and validation classes.
RIDGE = 2.0  # in units of the mean eigenvalue
PRIOR_CLASSES = 16  # the mean of a few classes says little of the others, so it is drawn toward zero


class Whitening(FeatureTransform):
    """Within-class covariance normalisation. Until it is fitted, it changes only the features' length."""

    key, setting, fitted = "whiten", (bool, False), True
    summary = "Centres unit-length features, and damps the directions in which a base class varies."
    centre: Tensor
    matrix: Tensor

    def __init__(self, features: int, value: bool = True) -> None:
        super().__init__(features, value)
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("matrix", torch.eye(features))

    def forward(self, features: Tensor) -> Tensor:
        return (F.normalize(features, dim=-1) - self.centre) @ self.matrix

    def fit(self, features: Tensor, counts: list[int]) -> None:
        classes = F.normalize(features.cpu().double(), dim=-1).split(counts)
        means = torch.stack([members.mean(0) for members in classes])
        residuals = torch.cat([members - mean for members, mean in zip(classes, means, strict=True)])
        images, d = residuals.shape
        spread, directions = torch.linalg.eigh(residuals.T @ residuals)
        ridge = RIDGE * (1 + d / images)  # few images make a noisy covariance
        gains = (1 + spread / spread.mean().clamp_min(1e-12) / ridge).rsqrt()
        self.matrix.copy_(directions * gains @ directions.T)
        self.centre.copy_(means.sum(0) / (len(classes) + PRIOR_CLASSES))
