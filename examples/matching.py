"""A method of your own: matching networks, where each support image votes for its class.

dist-msml train method.name=examples/matching.py:Matching method.options.sharpness=20
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_msml.methods import FeatureMethod
from dist_msml.models.backbone import Backbone
from dist_msml.settings import Settings


class Matching(FeatureMethod):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        sharpness = settings.method.options.get("sharpness", 10.0)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(sharpness)))

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        """support [tasks, s, d], labels [tasks, s], query [tasks, q, d] -> logits [1, tasks, q, ways]"""
        votes = self.log_sharpness.exp() * F.normalize(query, dim=-1) @ F.normalize(support, dim=-1).mT
        others = labels[:, None, :, None] != torch.arange(ways, device=labels.device)
        return votes[..., None].masked_fill(others, -math.inf).logsumexp(2)[None]
