"""Matching Networks: each support image votes for its class, by attention over cosines. Inductive.

Vinyals et al., "Matching Networks for One Shot Learning", 2016. With `method.context`, two LSTMs first embed
each image in the light of the whole support set: the paper's full context embeddings.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from dist_msml.methods.base import Adapted, FeatureMethod, one_hot
from dist_msml.models.backbone import Backbone
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings import Settings


class MatchingSettings(TransformSettings):
    context: bool = True
    """Full context embeddings."""
    reads: PositiveInt = 5
    """How often a query's LSTM reads the support set."""
    sharpness: PositiveFloat | None = 10.0
    """The first value of the learned scale of the logits. `None` takes each query's own length."""


class FullContext(nn.Module):
    def __init__(self, d: int, reads: int) -> None:
        super().__init__()
        self.reads = reads
        self.support_lstm = nn.LSTM(d, d, batch_first=True, bidirectional=True)
        self.query_lstm = nn.LSTMCell(2 * d, d)

    def of_support(self, support: Tensor) -> Tensor:
        onward, backward = self.support_lstm(support)[0].chunk(2, -1)
        embedded: Tensor = support + onward + backward
        return embedded

    def of_query(self, query: Tensor, memory: Tensor) -> Tensor:
        """query [tasks, q, d] reads memory [tasks, s, d], each query by itself."""
        state, cell = query, torch.zeros_like(query).flatten(0, 1)
        for _ in range(self.reads):
            read = (state @ memory.mT).softmax(-1) @ memory
            hidden, cell = self.query_lstm(
                torch.cat([query, read], -1).flatten(0, 1), (state.flatten(0, 1), cell)
            )
            state = query + hidden.view(query.shape)
        return state


class MatchingNetwork(FeatureMethod):
    settings_type = MatchingSettings
    independent_queries = True

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        method = self.settings
        self.context = FullContext(backbone.features, method.reads) if method.context else None
        if method.sharpness:
            self.log_sharpness = nn.Parameter(torch.tensor(math.log(method.sharpness)))

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        return MatchingNetwork.adapt_to_support(self, support, labels, ways)(query)[None]

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted:
        memory = self.context.of_support(support) if self.context else support
        directions, votes = F.normalize(memory, dim=-1).mT, one_hot(labels, ways, support.dtype)

        def logits(query: Tensor) -> Tensor:
            query = self.context.of_query(query, memory) if self.context else query
            if self.settings.sharpness:
                query = self.log_sharpness.exp() * F.normalize(query, dim=-1)
            shares = (query @ directions).softmax(-1) @ votes
            return shares.clamp_min(1e-30).log()

        return logits
