"""Baseline++: a cosine classifier, fine-tuned on the support set. Inductive.

Chen, Liu, Kira, Wang and Huang, 2019. It starts at the class means, and takes the whole support at each step.
"""

from typing import Any, ClassVar

from torch import Tensor

from dist_msml.methods.fine_tuning import FineTuningSettings, fine_tuned
from dist_msml.methods.heads import Head, Scores, cosines, prototypes_of


class BaselinePlus(Head):
    settings_type = FineTuningSettings
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "lr": (1e-5, 1e-4, 3e-4, 1e-3),
        "temperature": (2.0, 5.0, 10.0, 20.0),
    }

    def from_support(self, support: Tensor, members: Tensor) -> Scores:
        start, s = prototypes_of(support, members), support.shape[1]
        weight = fine_tuned(start, support, lambda p: (p - members) / s, self.settings, cosine=True)
        return lambda query: self.settings.temperature * cosines(weight, query)
