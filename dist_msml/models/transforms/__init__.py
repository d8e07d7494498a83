"""Feature transforms: the stage between a backbone and any head."""

from collections import OrderedDict
from typing import Any, Self

from pydantic import Field, create_model, model_validator
from torch import Tensor, nn

from dist_msml.models.transforms.base import FeatureTransform
from dist_msml.models.transforms.centring import Centring
from dist_msml.models.transforms.length import Length, Limit
from dist_msml.models.transforms.power import Power
from dist_msml.models.transforms.whitening import Whitening
from dist_msml.settings import MethodSettings

#: In the order in which they act.
TRANSFORMS: tuple[type[FeatureTransform], ...] = (Whitening, Power, Centring, Length, Limit)

_FIELDS: dict[str, Any] = {
    kind.key: (kind.setting[0], Field(kind.setting[1], description=kind.summary)) for kind in TRANSFORMS
}


class TransformSettings(create_model("TransformKeys", __base__=MethodSettings, **_FIELDS)):  # type: ignore[misc]
    """The base of the settings of a method that has these transforms."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.feature_length and self.feature_limit:
            raise ValueError("give one length: set method.feature_length=None or method.feature_limit=None")
        return self


class FeatureTransforms(nn.Sequential):
    """Those that the settings switch on."""

    def __init__(self, features: int, settings: MethodSettings) -> None:
        values = {kind: getattr(settings, kind.key, None) for kind in TRANSFORMS}
        super().__init__(OrderedDict((kind.key, kind(features, v)) for kind, v in values.items() if v))

    def fit_keys(self) -> list[str]:
        """The keys of the last fitted transform and of all before it. A change in one calls for a new fit."""
        last = max((TRANSFORMS.index(type(step)) for step in self if step.fitted), default=-1)
        return [kind.key for kind in TRANSFORMS[: last + 1]]

    def fit(self, features: Tensor, counts: list[int]) -> Tensor:
        """Fit each on what those before it give, and return what the last gives."""
        for step in self:
            assert isinstance(step, FeatureTransform)
            step.fit(features, counts)
            features = step(features)
        return features
