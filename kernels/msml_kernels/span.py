"""The inner loop without the feature dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor

from msml_kernels.polar_factor import inverse_sqrt
from msml_kernels.reference import Loop


def adapt_head(
    support: Tensor,
    targets: Tensor,
    query: Tensor,
    weight: Tensor,
    bias: Tensor,
    step_sizes: Tensor,
    prior_weight: Tensor,
    loop: Loop,
) -> Tensor:
    tasks, s, n = targets.shape
    basis = torch.cat([weight.mT, support if loop.second_order else support.detach()], 1)
    gram, scores = basis @ basis.mT, query @ basis.mT
    coef = torch.eye(n + s, n, dtype=gram.dtype, device=gram.device).expand(tasks, -1, -1)
    rows, bias = gram[:, n:].contiguous(), bias.unsqueeze(1)
    logits = []
    for step, step_size in enumerate(step_sizes, start=1):
        z = rows @ coef
        error = ((z + bias).softmax(-1) - targets) / s
        error = step_size * (error if loop.second_order else error.detach())
        update = prior_weight * coef - F.pad(error, (0, 0, n, 0))
        coef = update + coef @ (error.mT @ z) if loop.stiefel else update
        bias = prior_weight * bias - error.sum(1, keepdim=True)
        if loop.retract:
            coef = coef @ inverse_sqrt((coef.mT @ gram @ coef).double()).to(coef.dtype)
        if step in loop.stages:
            logits.append(scores @ coef + bias)
    return torch.stack(logits)
