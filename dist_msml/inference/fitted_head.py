"""What `fit` leaves on top of a backbone: one linear layer, on its features at unit length."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_msml.methods import Method
from dist_msml.models.transforms.power import signed_power


def views_of(features: Tensor, method: Method) -> list[Tensor]:
    """The backbone's features under the method's transforms, and its detail if it returns any."""
    plain, detail = features.tensor_split([method.backbone.features], -1)
    return [method.feature_transforms(plain), *[detail] * bool(detail.shape[-1])]


def side_by_side(views: list[Tensor], power: Tensor) -> Tensor:
    return torch.cat([F.normalize(signed_power(view, power), dim=-1) for view in views], -1)


@dataclass(frozen=True)
class FittedHead:
    method: Method
    power: Tensor  # []
    weight: Tensor  # [features, classes]
    bias: Tensor  # [classes]
    #: [], which the largest logit of most images of a known class reaches. NaN if it could not be measured.
    threshold: Tensor

    chunk: ClassVar[int] = 64  # images at once
    TENSORS: ClassVar[tuple[str, ...]] = ("power", "weight", "bias", "threshold")

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        return side_by_side(views_of(features, self.method), self.power) @ self.weight + self.bias
