"""What the heads share: methods that learn nothing, and so run on any trained backbone.

A class's prototype is a row of [tasks, ways, d], and scores are [tasks, ways, images]. With the few classes
in the middle, a softmax over them is vectorised along the images.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from dist_msml.methods.base import Adapted, FeatureMethod, one_hot
from dist_msml.models.backbone import Backbone
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings import Settings

#: Queries [tasks, q, d] -> scores [tasks, ways, q].
Scores = Callable[[Tensor], Tensor]


class UnitSettings(TransformSettings):
    """SimpleShot's L2N."""

    feature_length: PositiveFloat | None = 1.0


class CentredSettings(UnitSettings):
    """SimpleShot's CL2N."""

    centre: bool = True


class Head(FeatureMethod):
    """Scores are logits [tasks, ways, q], and `members` [tasks, ways, s] are the one-hot labels."""

    meta_trains = False
    independent_queries = True

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self.feature_transforms.requires_grad_(False)  # so they follow the settings on a finished run too
        self.independent_queries &= not self.transductive

    def from_support(self, support: Tensor, members: Tensor) -> Scores:
        """What the head makes of the support alone. No query's scores depend on another query."""
        raise NotImplementedError

    def with_queries(self, support: Tensor, members: Tensor, query: Tensor) -> Tensor:
        """A transductive head's scores."""
        raise NotImplementedError

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        members = memberships(labels, ways, support.dtype)
        if self.transductive:
            return self.with_queries(support, members, query).mT[None]
        return self.from_support(support, members)(query).mT[None]

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted | None:
        if self.transductive:
            return None
        scores = self.from_support(support, memberships(labels, ways, support.dtype))
        return lambda query: scores(query).mT

    def keep_queries_apart(self) -> None:
        """As a task of its own, a query would be centred on itself, or shared evenly among the classes."""
        if type(self).classify is Head.classify:
            self.transductive, self.independent_queries = False, True

    def describe(self, device: torch.device, ways: int, support: int) -> str:
        return f"{self.settings.name}, which has nothing to meta-train"


def memberships(labels: Tensor, ways: int, dtype: torch.dtype) -> Tensor:
    """labels [tasks, s] -> one-hot [tasks, ways, s]"""
    return one_hot(labels, ways, dtype).mT.contiguous()


def prototypes_of(support: Tensor, members: Tensor) -> Tensor:
    """The class means [tasks, ways, d]."""
    return F.normalize(members, p=1, dim=-1) @ support


def lengths(rows: Tensor) -> Tensor:
    """[tasks, n, d] -> [tasks, n, 1], never zero"""
    return torch.linalg.vector_norm(rows, dim=-1, keepdim=True).clamp_min(1e-12)


def cosines(prototypes: Tensor, images: Tensor) -> Tensor:
    """Dividing the scores, and not the features, saves a copy of the features."""
    return prototypes @ images.mT / lengths(prototypes) / lengths(images).mT


def closeness(prototypes: Tensor, images: Tensor) -> Tensor:
    """Minus the squared distances, without each image's own squared length, which softmax ignores."""
    return torch.baddbmm(lengths(prototypes).square(), prototypes, images.mT, beta=-1, alpha=2)
