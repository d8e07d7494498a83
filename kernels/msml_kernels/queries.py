"""The inner loop that also learns from the queries, without the feature dimension.

As in `span`, W^T = C P. Here the basis P (m x d) holds the support and the queries at unit length, and then
the head's start, so m = s + q + n. A task's state is C, the cosines Z = C P P^T and the soft labels U, each
n x m. `reference.adapt_head_with_queries` has the equations.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from msml_kernels.reference import FAR, SHARE_FLOOR, VOTE_FLOOR, Loop

TINY = 1e-24  # a squared length that counts as zero


def adapt_head(
    support: Tensor,
    targets: Tensor,
    query: Tensor,
    weight: Tensor,
    bias: Tensor,
    step_sizes: Tensor,
    prior_weight: Tensor,
    query_terms: Tensor,
    neighbour_terms: Tensor,
    loop: Loop,
    backend: str,
) -> Tensor:
    """As `reference.adapt_head_with_queries`."""
    (tasks, s, n), q = targets.shape, query.shape[1]
    basis = torch.cat([support, query, weight.mT], 1)
    gram = basis @ basis.mT
    lengths = gram.diagonal(dim1=1, dim2=2)[:, : s + q].clamp_min(TINY).sqrt()
    scales = F.pad(lengths.reciprocal(), (0, n), value=1.0)
    gram = gram * scales.unsqueeze(1) * scales.unsqueeze(2)
    coef = F.pad(torch.eye(n, dtype=gram.dtype, device=gram.device), (s + q, 0)).expand(tasks, -1, -1)
    cosines = gram[:, s + q :]
    guesses = (query_terms[0, 2] * cosines[..., s : s + q] + bias.unsqueeze(2)).softmax(1)
    start = torch.stack([coef, cosines, F.pad(torch.cat([targets.mT, guesses], 2), (0, n))], 1)
    neighbours = _neighbours(gram[:, : s + q, : s + q], s, neighbour_terms)
    rates = torch.cat([step_sizes.unsqueeze(1) / s, query_terms], 1)
    arguments = (gram, neighbours, lengths[:, :s], bias, start, rates, prior_weight)
    if backend == "triton":
        from msml_kernels import queries_triton

        scores = queries_triton.descend(*(tensor.float() for tensor in arguments), loop=loop).to(query.dtype)
    else:
        scores = descend(*arguments, loop=loop)
    return scores.permute(1, 0, 3, 2).contiguous()


def _neighbours(cosines: Tensor, s: int, terms: Tensor) -> Tensor:
    """[tasks, s + q, q]: each image's weight in a query's vote. One that is near to many counts less."""
    near = terms[0] * cosines
    near.diagonal(dim1=1, dim2=2).fill_(FAR)
    return (near[..., s:] - terms[1] * near.logsumexp(2, keepdim=True)).softmax(1)


def descend(
    gram: Tensor,  # [tasks, m, m]
    neighbours: Tensor,  # [tasks, s + q, q]
    lengths: Tensor,  # [tasks, s]
    bias: Tensor,  # [tasks, n]
    start: Tensor,  # [tasks, 3, n, m]: C, Z and U
    rates: Tensor,  # [T, 8]: the step size over s, then the query terms
    prior: Tensor,  # []
    *,
    loop: Loop,
) -> Tensor:
    """Take all steps, and return the queries' logits after each stage: [tasks, stages, n, q]."""
    s, q, n = lengths.shape[1], neighbours.shape[2], bias.shape[1]
    (coef, cosines, labels), lengths, bias = start.unbind(1), lengths.unsqueeze(1), bias.unsqueeze(2)
    targets, guesses, unused = labels.split([s, q, n], 2)
    shots, outputs = targets.sum(2, keepdim=True), []
    for step, (rate, pull, mass, heat, vote, keep, tight, even) in enumerate(rates, start=1):
        counts = guesses.sum(2, keepdim=True)
        share = pull / (shots + counts + mass)
        error = rate * lengths * (targets - torch.addcmul(bias, lengths, cosines[..., :s]).softmax(1))
        move = torch.cat([torch.addcmul(error, share, targets), share * guesses, unused], 2)
        moved = torch.addcmul(move, prior, coef)
        coef = moved.baddbmm(cosines @ move.mT, coef, alpha=-1) if loop.stiefel else moved
        cosines = coef @ gram
        scale = (coef * cosines).sum(2, keepdim=True).clamp_min(TINY).rsqrt()
        coef, cosines = coef * scale, cosines * scale
        own = cosines[..., s : s + q]
        by_class = bias + tight * (guesses * own).sum(2, keepdim=True) / (counts + 1)
        by_class = by_class - even * (counts / max(q, 1) + SHARE_FLOOR).log()
        votes = torch.cat([targets, guesses], 2) @ neighbours + VOTE_FLOOR
        scores = by_class.addcmul(heat, own).addcmul(vote, votes.log()).addcmul(keep, guesses)
        guesses = scores.softmax(1)
        if step in loop.stages:
            outputs.append(scores)
    return torch.stack(outputs, 1)
