"""SimpleShot: the nearest class mean, on centred features of unit length. Inductive.

Wang, Chao, Weinberger and van der Maaten, 2019.
"""

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat
from torch import Tensor

from dist_msml.methods.heads import (
    CentredSettings,
    Head,
    Scores,
    closeness,
    cosines,
    prototypes_of,
)


class SimpleShotSettings(CentredSettings):
    metric: Literal["euclidean", "cosine"] = "euclidean"
    """How a query is compared with a class's mean."""
    temperature: PositiveFloat = 10.0
    """Multiplies the scores, so a higher one makes the probabilities sharper."""


class SimpleShot(Head):
    settings_type = SimpleShotSettings
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {"metric": ("euclidean", "cosine")}

    def from_support(self, support: Tensor, members: Tensor) -> Scores:
        prototypes = prototypes_of(support, members)
        score = cosines if self.settings.metric == "cosine" else closeness
        return lambda query: self.settings.temperature * score(prototypes, query)
