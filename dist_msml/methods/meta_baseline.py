"""Meta-Baseline: cosine to the class means, meta-trained from a pretrained backbone. Inductive.

Chen et al., "Meta-Baseline: Exploring Simple Meta-Learning for Few-Shot Learning", 2021.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from dist_msml.methods.base import Adapted, FeatureMethod, class_means
from dist_msml.models.backbone import Backbone
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings import Settings


class MetaBaselineSettings(TransformSettings):
    sharpness: PositiveFloat = 10.0
    """The first value of the learned scale of the logits."""


class MetaBaseline(FeatureMethod):
    settings_type = MetaBaselineSettings
    independent_queries = True

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(self.settings.sharpness)))

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        return MetaBaseline.adapt_to_support(self, support, labels, ways)(query)[None]

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted:
        means = self.log_sharpness.exp() * F.normalize(class_means(support, labels, ways), dim=-2)
        return lambda query: F.normalize(query, dim=-1) @ means
