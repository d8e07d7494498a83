"""Alpha-TIM: TIM with Tsallis entropies, which tolerate uneven queries. Transductive.

Veilleux, Boudiaf, Piantanida and Ben Ayed, 2021. The entropy of p is (1 - sum(p^alpha)) / (alpha - 1).
"""

from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from dist_msml.methods.tim import TIM, TIMSettings


class AlphaTIMSettings(TIMSettings):
    support_weight: NonNegativeFloat = 1.0
    conditional_weight: NonNegativeFloat = 1.0
    alpha: Annotated[float, Field(gt=0)] = 5.0
    """The order of the Tsallis entropies."""


class AlphaTIM(TIM):
    settings_type = AlphaTIMSettings
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "lr": (1e-4, 3e-4, 1e-3),
        "temperature": (10.0, 15.0, 30.0),
        "alpha": (2.0, 3.0, 5.0, 7.0),
    }

    def entropy_slope(self, p: Tensor) -> Tensor:
        alpha, shannon = self.settings.alpha, super().entropy_slope(p)
        # Shannon's slope is -log(p), and his entropy is the limit at 1.
        return shannon if alpha == 1 else (shannon * (1 - alpha)).exp() * (alpha / (1 - alpha))
