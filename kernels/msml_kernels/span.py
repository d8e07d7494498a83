"""The inner loop without the feature dimension.

The head never leaves the span of the support features X and its own start W0. With the basis
P = [X; W0^T] (m x d) and W^T = C P, a step on the coefficients C (n x m, starting as [0, I]) is

    Z = C K                        K = P X^T, the Gram matrix (m x s)
    E = softmax(Z + b) - Y         n x s
    C <- (g I + r Z E^T) C - r [E, 0]        r = step size / s; no Z E^T in the Euclidean loop
    b <- g b - r E 1

A task's state is [C, b], n x (m + 1). This file makes K and the logits, which touch d once each;
`span_torch` and `span_triton` run the steps between.

Where s is large against d, the plain form is cheaper. It is the same loop in the basis P = I:
C is W^T, K is X^T, and E X stands for [E, 0].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from msml_kernels import span_torch
from msml_kernels.reference import Loop


def is_cheaper(s: int, d: int, n: int, steps: int) -> bool:
    """Whether this form takes fewer multiplications than the plain one."""
    m = n + s
    return s * m * d + steps * n * (s * m + s * n + m * n) < steps * n * 2 * d * (s + n)


def adapt_head(
    support: Tensor,
    targets: Tensor,
    query: Tensor,
    weight: Tensor,
    bias: Tensor,
    step_sizes: Tensor,
    prior_weight: Tensor,
    loop: Loop,
    backend: str,
) -> Tensor:
    """As `reference.adapt_head`."""
    tasks, s, n = targets.shape
    if not loop.second_order:
        support = support.detach()
    if loop.in_span:
        basis = torch.cat([support, weight.mT], 1)
        eye = torch.eye(n, dtype=bias.dtype, device=bias.device).expand(tasks, n, n)
        gram, coef = basis @ (basis if loop.retract else support).mT, F.pad(eye, (s, 0))
    else:
        basis, gram, coef = None, support.mT, weight.mT
    start = torch.cat([coef, bias.unsqueeze(2)], 2)
    arguments = (gram, targets.mT, start, step_sizes / s, prior_weight)
    if backend == "triton":
        from msml_kernels import span_triton

        states = span_triton.descend(*(tensor.float() for tensor in arguments), loop=loop).to(query.dtype)
    else:
        states = span_torch.descend(*arguments, loop=loop)
    return _logits(states, basis, query)


def _logits(states: Tensor, basis: Tensor | None, query: Tensor) -> Tensor:
    """States [tasks, stages, n, m + 1] -> [stages, tasks, q, n], multiplied in the cheaper order."""
    (stages, n), m, q = states.shape[1:3], states.shape[3] - 1, query.shape[1]
    coefs, biases = states.flatten(1, 2).split([m, 1], 2)
    if basis is None:
        logits = query @ coefs.mT
    elif stages * n * (m + q) < m * q:
        logits = query @ (coefs @ basis).mT
    else:
        logits = (query @ basis.mT) @ coefs.mT
    return (logits + biases.mT).unflatten(2, (stages, n)).movedim(2, 0).contiguous()
