"""The paper's equations, plainly, on autograd. Every other backend is checked against these."""

from dataclasses import dataclass

import torch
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
