"""The linear classifier that the inner loops adapt: how its features are scaled, and where it starts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.methods.base import Method, class_means
from dist_msml.models.backbone import Backbone
from dist_msml.settings import Settings
from msml_kernels import polar


class LinearHeadMethod(Method):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        method = self.settings
        self.stages = method.weighted_stages()
        self.prior_weight = nn.Parameter(torch.ones(())) if method.prior_weight == "learned" else None
        self.log_length, self.log_power = (
            nn.Parameter(torch.tensor(math.log(start))) if start else None
            for start in (method.feature_length, method.feature_power)
        )
        if method.head_start == "learned":
            ways = self.fixed_ways = settings.episode.ways
            if ways > backbone.features:
                raise UserError(
                    f"a learned head of {ways} ways needs as many features, not {backbone.features}"
                )
            self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(backbone.features, ways)).contiguous())
            self.bias = nn.Parameter(torch.zeros(ways))

    def head_parameters(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        if not self.fixed_ways:
            return [], []
        if self.settings.geometry == "stiefel":
            return [self.weight], [self.bias]
        return [], [self.weight, self.bias]

    def _scale(self, features: Tensor) -> Tensor:
        if self.log_power is not None:
            features = signed_power(features, self.log_power.exp())
        if self.log_length is not None:
            return F.normalize(features, dim=-1) * self.log_length.exp()
        if limit := self.settings.feature_limit:
            return features * (limit / features.norm(dim=-1, keepdim=True).clamp_min(limit))
        return features

    def _start(self, support: Tensor, labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
        """The learned head where it fits; for any other number of ways, the class means made orthonormal."""
        if ways == self.fixed_ways:
            return self.weight, self.bias
        return polar(class_means(support, labels, ways)), support.new_zeros(ways)


def signed_power(features: Tensor, power: Tensor) -> Tensor:
    """Raises each feature's size to this power. Near zero it is linear, so that its gradient is finite."""
    size = features.abs()
    floor = (0.01 * size.mean(-1, keepdim=True)).clamp_min(1e-12)
    return features * (size + floor) ** (power - 1)
