"""The paper's equations, plainly, on autograd. Every other backend is checked against these."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from msml_kernels.polar_factor import polar


@dataclass(frozen=True)
class Loop:
    """What an inner loop does, apart from its tensors."""

    stages: tuple[int, ...]
    stiefel: bool
    retract: bool
    second_order: bool
    in_span: bool = True  # for the fast backends: see `span`


#: The columns of `query_terms`.
QUERY_TERMS = ("pull", "mass", "heat", "vote", "keep", "tight", "even")
VOTE_FLOOR, SHARE_FLOOR = 0.05, 0.02  # they bound what a class loses by having no votes, or no queries
FAR = -1e4  # the similarity of an image to itself, so that it is not its own neighbour


def stiefel_project(weight: Tensor, grad: Tensor) -> Tensor:
    return grad - weight @ (grad.mT @ weight)


def adapt_head(
    support: Tensor,  # [tasks, s, d]
    targets: Tensor,  # [tasks, s, n], one-hot
    query: Tensor,  # [tasks, q, d]
    weight: Tensor,  # [tasks, d, n]
    bias: Tensor,  # [tasks, n]
    step_sizes: Tensor,  # [T]
    prior_weight: Tensor,  # []
    loop: Loop,
) -> Tensor:
    bias = bias.unsqueeze(1)
    logits = []
    for step, step_size in enumerate(step_sizes, start=1):
        error = ((support @ weight + bias).softmax(-1) - targets) / support.shape[1]
        grad, bias_grad = support.mT @ error, error.sum(1, keepdim=True)
        if not loop.second_order:
            grad, bias_grad = grad.detach(), bias_grad.detach()
        direction = stiefel_project(weight, grad) if loop.stiefel else grad
        weight = prior_weight * weight - step_size * direction
        bias = prior_weight * bias - step_size * bias_grad
        if loop.retract:
            weight = polar(weight)
        if step in loop.stages:
            logits.append(query @ weight + bias)
    return torch.stack(logits)


def adapt_head_with_queries(
    support: Tensor,
    targets: Tensor,
    query: Tensor,
    weight: Tensor,
    bias: Tensor,
    step_sizes: Tensor,
    prior_weight: Tensor,
    query_terms: Tensor,  # [T, 7]
    neighbour_terms: Tensor,  # [2]
    loop: Loop,
) -> Tensor:
    s, q, bias = support.shape[1], query.shape[1], bias.unsqueeze(1)
    images = F.normalize(torch.cat([support, query], 1), dim=-1)
    sharpness, hubness = neighbour_terms
    itself = torch.eye(s + q, dtype=torch.bool, device=images.device)
    near = (sharpness * images @ images.mT).masked_fill(itself, FAR)
    neighbours = (near - hubness * near.logsumexp(1, keepdim=True))[:, s:].softmax(-1)
    guesses = (query_terms[0, 2] * images[:, s:] @ weight + bias).softmax(-1)
    logits = []
    for step, (step_size, terms) in enumerate(zip(step_sizes, query_terms, strict=True), start=1):
        pull, mass, heat, vote, keep, tight, even = terms
        labels = torch.cat([targets, guesses], 1)
        support_grad = support.mT @ ((support @ weight + bias).softmax(-1) - targets) / s
        means = images.mT @ labels / (labels.sum(1, keepdim=True) + mass)
        grad = step_size * support_grad - pull * means
        direction = stiefel_project(weight, grad) if loop.stiefel else grad
        weight = F.normalize(prior_weight * weight - direction, dim=1)
        cosines, counts = images[:, s:] @ weight, guesses.sum(1, keepdim=True)
        scores = (
            heat * cosines
            + bias
            + vote * (neighbours @ labels + VOTE_FLOOR).log()
            + keep * guesses
            + tight * (guesses * cosines).sum(1, keepdim=True) / (counts + 1)
            - even * (counts / max(q, 1) + SHARE_FLOOR).log()
        )
        guesses = scores.softmax(-1)
        if step in loop.stages:
            logits.append(scores)
    return torch.stack(logits)
