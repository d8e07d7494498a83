"""BD-CSPN: cosine to prototypes that are rectified with pseudo-labelled queries. Transductive.

Liu, Song and Qin, 2020. The queries are first shifted, so that their mean is the support's.
"""

from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from dist_msml.methods.heads import CentredSettings, Head, Scores, cosines, lengths, prototypes_of


class BDCSPNSettings(CentredSettings):
    temperature: PositiveFloat = 10.0
    """Multiplies the scores, so a higher one makes the probabilities sharper."""
    pseudo_labels: PositiveInt | None = 8
    """How many of the most confident queries rectify each class's mean. `None` takes all."""
    shift: Literal["always", "rectification", "never"] = "always"
    """Where the queries are shifted to the support's mean."""


class BDCSPN(Head):
    settings_type = BDCSPNSettings
    transductive = True
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {
        "temperature": (1.0, 5.0, 10.0),
        "pseudo_labels": (4, 8, None),
        "shift": ("always", "rectification", "never"),
    }

    def from_support(self, support: Tensor, members: Tensor) -> Scores:
        prototypes = rectified_alone(support, members, self.settings)
        return lambda query: self.settings.temperature * cosines(prototypes, query)

    def with_queries(self, support: Tensor, members: Tensor, query: Tensor) -> Tensor:
        prototypes, dots, query_lengths = rectified(support, members, query, self.settings)
        return dots * (self.settings.temperature / lengths(prototypes)) / query_lengths


class Rectified(NamedTuple):
    prototypes: Tensor
    #: Their products [tasks, ways, q] with the queries, and the lengths [tasks, 1, q] of those.
    dots: Tensor
    query_lengths: Tensor


def rectified_alone(support: Tensor, members: Tensor, method: BDCSPNSettings) -> Tensor:
    """The prototypes where no query has a part."""
    known = cosines(prototypes_of(support, members), support).where(members > 0, -torch.inf)
    return (method.temperature * known).softmax(-1) @ support


def rectified(support: Tensor, members: Tensor, query: Tensor, method: BDCSPNSettings) -> Rectified:
    """The shift is added to the queries' products and lengths, which saves a shifted copy of them."""
    (_, ways, s), q = members.shape, query.shape[1]
    start = prototypes_of(support, members)
    start = start / lengths(start)
    shift = torch.zeros_like(support[:, :1])
    if method.shift != "never":
        shift = support.mean(1, keepdim=True) - query.sum(1, keepdim=True) / q
    probes = torch.cat([start, shift], 1)
    products, moved = probes @ query.mT, probes @ shift.mT
    plain = lengths(query).mT
    shifted = (plain.square() + 2 * products[:, ways:] + moved[:, ways:]).clamp_min(1e-12).sqrt()
    similarity = (products + moved)[:, :ways] / shifted

    # A query is offered to its nearest class, which takes the most similar of them.
    scores = similarity.where(similarity == similarity.amax(1, keepdim=True), -torch.inf)
    if method.pseudo_labels and method.pseudo_labels < q:
        scores = scores.where(scores >= scores.topk(method.pseudo_labels).values[..., -1:], -torch.inf)
    known = (start @ support.mT / lengths(support).mT).where(members > 0, -torch.inf)
    weights = (method.temperature * torch.cat([known, scores], -1)).softmax(-1)
    prototypes = torch.baddbmm(weights[..., :s] @ support, weights[..., s:], query)
    prototypes = prototypes.addcmul_(weights[..., s:].sum(-1, keepdim=True), shift)
    if method.shift == "always":
        return Rectified(prototypes, torch.baddbmm(prototypes @ shift.mT, prototypes, query.mT), shifted)
    return Rectified(prototypes, prototypes @ query.mT, plain)
