"""The head: the angle to each class's mean, once the directions in which a class's images differ are damped.

It is linear discriminant analysis with a ridge, and becomes the nearest class mean as the ridge grows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# These were chosen on DINOv2-S features of the base classes of CIFAR-FS, mini-ImageNet and Omniglot.
CENTRING = 0.5  # the mean of a few classes says little of where features lie, so only so much is subtracted
NOISE = 0.6  # how much of its noise is taken out of a mean's length
PRIOR_IMAGES = 20  # few images make a noisy covariance, so they get a larger ridge


class Linear(NamedTuple):
    weight: Tensor  # [features, classes]
    bias: Tensor  # [classes], -inf for a class that had no image


def whitened_means(rows: Tensor, labels: Tensor, classes: int, ridges: Sequence[float]) -> Iterator[Linear]:
    """A head for each ridge, which is a share of the variance within a class. rows [images, features]"""
    present, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    means = rows.new_zeros(len(present), rows.shape[1]).index_add_(0, labels, rows) / counts[:, None]
    residuals, freedom = (rows - means[labels])[counts[labels] > 1], len(rows) - len(present)
    variance = (residuals.square().sum() / max(freedom, 1)).clamp_min(1e-12)
    centre = CENTRING * means.mean(0)
    means = means - centre
    # Noise lengthens the mean of a small class, and so would lower all its cosines.
    signal = (1 - NOISE * variance / counts / means.square().sum(1)).clamp_min(0.25)
    few = len(residuals) < rows.shape[1]
    scatter = residuals @ residuals.T if few else residuals.T @ residuals
    right = residuals @ means.T if few else means.T
    for ridge in ridges:
        shift = ridge * variance * (freedom + PRIOR_IMAGES)
        solved = torch.cholesky_solve(right, torch.linalg.cholesky(scatter / shift + torch.eye(len(scatter))))
        directions = means.T - residuals.T @ solved / shift if few else solved  # Woodbury's identity
        directions = directions * ((directions * means.T).sum(0) * signal).clamp_min(1e-20).rsqrt()
        # A mean's own logit is made about 1 and its others 0, so one temperature and threshold suit any fit.
        own, overall = (directions * means.T).sum(0).mean(), means.mean(0) @ directions.mean(1)
        lead = ((own - overall) * len(present) / max(1, len(present) - 1)).clamp_min(1e-6)
        weight, bias = rows.new_zeros(rows.shape[1], classes), rows.new_full((classes,), -torch.inf)
        weight[:, present], bias[present] = directions / lead, 1 - (centre @ directions + own) / lead
        yield Linear(weight, bias)
