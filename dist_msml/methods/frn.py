"""FRN: the class whose support feature maps best rebuild the query's map, by ridge regression. Inductive.

Wertheimer et al., "Few-Shot Classification with Feature Map Reconstruction Networks", 2021.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from dist_msml.methods.base import Adapted, FeatureMethod, Losses
from dist_msml.methods.r2d2 import ridge_solve
from dist_msml.models.backbone import Backbone
from dist_msml.settings import MethodSettings, Settings


class FRNSettings(MethodSettings):
    sharpness: PositiveFloat = 10.0
    """The first value of the learned scale of the logits."""
    orthogonality_weight: NonNegativeFloat = 0.03
    """The weight of the loss that keeps the classes' feature maps apart."""


class FRN(FeatureMethod):
    """A map has r positions of c channels, and a class has k shots."""

    settings_type = FRNSettings
    independent_queries = True
    spatial = True
    training_keys = ("orthogonality_weight",)

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        # The paper's alpha, beta and log gamma.
        self.log_ridge, self.log_gain = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(self.settings.sharpness)))

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        return FRN.adapt_to_support(self, support, labels, ways)(query)[None]

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted:
        """With G = S^T S and H = (G + ridge I)^-1 G, a query Q is rebuilt as gain Q H.

        Its squared error is |Q|^2, which softmax ignores, less the trace of Q gain H (2 - gain H) Q^T.
        Where a class has fewer vectors than channels, G is S S^T instead, and Q S^T stands for Q.
        """
        pools = self._pools(support, labels, ways)
        vectors, channels = pools.shape[-2:]
        few, ridge, gain = vectors < channels, vectors / channels * self.log_ridge.exp(), self.log_gain.exp()
        gram = pools @ pools.mT if few else pools.mT @ pools
        hat = ridge_solve(gram, ridge, gram)
        if few:
            forms = gain * ridge_solve(gram, ridge, 2 * pools - gain * hat @ pools)
        else:
            forms = gain * (2 * hat - gain * hat @ hat)

        def logits(query: Tensor) -> Tensor:
            rows = self._vectors(query).flatten(1, 2)
            # Class by class, so that scoring needs no more memory for more ways.
            explained = [
                ((rows @ form.mT) * (rows @ pool.mT if few else rows)).sum(-1)
                for form, pool in zip(forms.unbind(1), pools.unbind(1), strict=True)
            ]
            by_position = torch.stack(explained, -1).unflatten(1, (query.shape[1], -1))
            return self.log_sharpness.exp() * by_position.mean(2)

        return logits

    def feature_losses(
        self, support: Tensor, labels: Tensor, query: Tensor, answers: Tensor, ways: int, keys: Tensor | None
    ) -> Losses:
        """Adds the sum over pairs of classes of |S_i S_j^T|^2, with the whole support scaled to length 1."""
        losses = super().feature_losses(support, labels, query, answers, ways, keys)
        if not (weight := self.settings.orthogonality_weight):
            return losses
        pools = self._pools(support, labels, ways)
        grams = pools.mT @ pools / pools.square().sum((1, 2, 3), keepdim=True).clamp_min(1e-12)
        overlap = (grams.sum(1).square().sum((1, 2)) - grams.square().sum((1, 2, 3))) / 2
        return losses._replace(by_stage=losses.by_stage + weight * overlap)

    def _vectors(self, features: Tensor) -> Tensor:
        """[tasks, n, d] -> [tasks, n, r, c], of about length 1 whatever the backbone's width"""
        channels = self.backbone.map_shape[-1]
        return features.unflatten(-1, (-1, channels)) / math.sqrt(channels)

    def _pools(self, support: Tensor, labels: Tensor, ways: int) -> Tensor:
        """[tasks, ways, k r, c]"""
        by_class = support.take_along_dim(labels.argsort(dim=1, stable=True)[..., None], 1)
        return self._vectors(by_class).unflatten(1, (ways, -1)).flatten(2, 3)
