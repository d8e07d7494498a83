"""The steps of `span` in PyTorch, with a reverse pass that keeps no graph.

Matrices are [tasks, rows, columns], or for the smallest tasks on a CPU [1, rows, columns, tasks],
where vector instructions then run across tasks. Dimensions 1 and 2 mean the same in both.
"""

from typing import Any

import torch
from torch import Tensor

from msml_kernels.backends import needs_grad, no_autocast, refuse_create_graph
from msml_kernels.polar_factor import inverse_sqrt
from msml_kernels.reference import Loop

TOGETHER = 20  # steps whose terms of the Gram matrix's gradient are added in one product


def descend(
    gram: Tensor, targets: Tensor, start: Tensor, rates: Tensor, prior: Tensor, *, loop: Loop
) -> Tensor:
    """Take all steps, and return the states after each stage: [tasks, stages, n, m + 1].

    gram is [tasks, m, s], or with `retract` all of P P^T, [tasks, m, m]. targets is [tasks, n, s],
    start [tasks, n, m + 1], rates [T] and prior []. In the plain form gram is X^T, and m is d.
    """
    tasks, n, s = targets.shape
    # bmm leaves products of under 400 multiplications to a scalar loop.
    tasks_last = gram.is_cpu and not loop.retract and n * s * gram.shape[1] < 400 and tasks >= 16
    if tasks_last:
        gram, targets, start = (tensor.movedim(0, -1).unsqueeze(0) for tensor in (gram, targets, start))
    arguments = (gram.contiguous(), targets.contiguous(), start.contiguous(), rates, prior)
    if needs_grad(*arguments) and not loop.retract:
        states = _Descend.apply(*arguments, loop)
    else:
        states = _forward(*arguments, loop)
    return states.squeeze(0).movedim(-1, 0) if tasks_last else states


def _times(left: Tensor, right: Tensor) -> Tensor:
    if left.ndim == 3:
        return torch.bmm(left, right)
    return (left.unsqueeze(3) * right.unsqueeze(1)).sum(2)


def _forward(
    gram: Tensor,
    targets: Tensor,
    start: Tensor,
    rates: Tensor,
    prior: Tensor,
    loop: Loop,
    history: list[Tensor] | None = None,
) -> Tensor:
    """Autograd can follow this. If `history` is given, each step adds what the reverse pass needs."""
    n, s = targets.shape[1:3]
    coef, bias = (part.contiguous() for part in start.split([gram.shape[1], 1], 2))
    support_gram = gram.narrow(2, 0, s).contiguous() if loop.in_span else gram
    decay = prior * torch.eye(n, dtype=gram.dtype, device=gram.device).view(n, n, *[1] * (gram.ndim - 3))
    states = []
    for step, rate in enumerate(rates, start=1):
        product = _times(coef, support_gram)
        chances = (product + bias).softmax(1)
        error = (chances if loop.second_order else chances.detach()) - targets
        update = error if loop.in_span else _times(error, gram.transpose(1, 2))
        # Z E^T is also W^T (E X)^T, which is the smaller product in the plain form.
        left = product if loop.in_span else coef
        mix = decay.addcmul(_times(left, update.transpose(1, 2)), rate) if loop.stiefel else decay
        if history is not None:
            history += coef, bias, product if loop.in_span else update, chances, error, mix
        coef = _times(mix, coef) if loop.stiefel else coef * prior
        coef.narrow(2, 0, update.shape[2]).addcmul_(update, rate, value=-1)
        bias = (bias * prior).addcmul_(error.sum(2, keepdim=True), rate, value=-1)
        if loop.retract:
            overlaps = (coef @ gram if loop.in_span else coef).double() @ coef.double().mT  # W^T W
            coef = inverse_sqrt(overlaps).to(coef.dtype) @ coef
        if step in loop.stages:
            states.append(torch.cat([coef, bias], 2))
    return torch.stack(states, 1)


def _reverse(
    d_states: Tensor,
    gram: Tensor,
    rates: Tensor,
    prior: Tensor,
    history: list[Tensor],
    loop: Loop,
    want_rates: bool,
    want_prior: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The gradients of gram, start, rates and prior. d_x is the loss's gradient in x."""
    m = gram.shape[1]
    gram_t = gram.transpose(1, 2).contiguous()
    stages = dict(zip(loop.stages, d_states.unbind(1), strict=True))
    d_coef, d_bias = (part.new_zeros(part.shape) for part in history[:2])
    d_gram, d_rates, d_prior = torch.zeros_like(gram), [], torch.zeros_like(prior)
    waiting: list[tuple[Tensor, Tensor]] = []
    for step, rate in reversed(list(enumerate(rates))):
        coef, bias, kept, chances, error, mix = history[6 * step : 6 * step + 6]
        left, update = (kept, error) if loop.in_span else (coef, kept)
        if step + 1 in stages:
            d_coef += stages[step + 1].narrow(2, 0, m)
            d_bias += stages[step + 1].narrow(2, m, 1)
        if want_prior:
            d_prior += _inner(d_coef, coef) + _inner(d_bias, bias)
        # d_update, d_left, d_error and d_product leave out the factor `rate`.
        d_update, d_left = d_coef.narrow(2, 0, update.shape[2]).neg(), None
        if loop.stiefel:
            d_mix = _times(d_coef, coef.transpose(1, 2))
            d_update += _times(d_mix.transpose(1, 2), left)
            d_left = _times(d_mix, update)
        d_coef = _times(mix.transpose(1, 2), d_coef) if loop.stiefel else d_coef.mul_(prior)
        if loop.in_span:
            d_error, d_product = d_update.sub_(d_bias), d_left
        else:
            d_error, d_product = _times(d_update, gram).sub_(d_bias), None
            _add_times(d_gram, d_update.mul_(rate).transpose(1, 2), error)
            d_coef = d_coef if d_left is None else d_coef.addcmul_(d_left, rate)
        if want_rates:
            d_rates.append(_inner(d_error, error))
        d_bias *= prior
        if loop.second_order:
            d_logits = d_error.mul_(chances)
            d_logits.addcmul_(chances, d_logits.sum(1, keepdim=True), value=-1)
            d_bias.addcmul_(d_logits.sum(2, keepdim=True), rate)
            d_product = d_logits if d_product is None else d_product.add_(d_logits)
        if d_product is not None:
            _add_times(d_coef, d_product.mul_(rate), gram_t)
            waiting.append((coef, d_product))
        if waiting and step % TOGETHER == 0:
            coefs, d_products = (torch.cat(parts, 1) for parts in zip(*waiting, strict=True))
            _add_times(d_gram, coefs.transpose(1, 2), d_products)
            waiting.clear()
    d_start = torch.cat([d_coef, d_bias], 2)
    return d_gram, d_start, torch.stack(d_rates[::-1]) if want_rates else None, d_prior


def _add_times(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.ndim == 3:
        total.baddbmm_(left, right)
    else:
        total += _times(left, right)


def _inner(left: Tensor, right: Tensor) -> Tensor:
    return torch.dot(left.reshape(-1), right.reshape(-1))


class _Descend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gram: Tensor, targets: Tensor, start: Tensor, rates: Tensor, prior: Tensor, loop: Loop
    ) -> Tensor:
        ctx.loop, ctx.history = loop, []
        ctx.save_for_backward(gram, rates, prior)
        # Small tasks are bound by the cost of a call, which is lowest on tensors made in inference mode.
        with torch.inference_mode():
            gram, targets, start, rates, prior = (t.clone() for t in (gram, targets, start, rates, prior))
            states = _forward(gram, targets, start, rates, prior, loop, ctx.history)
        return states.clone()

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        with no_autocast(d_states.device), torch.inference_mode():
            gram, rates, prior = (tensor.clone() for tensor in ctx.saved_tensors)
            found = _reverse(d_states, gram, rates, prior, ctx.history, ctx.loop, *ctx.needs_input_grad[3:5])
        d_gram, *rest = (None if part is None else part.clone() for part in found)
        return d_gram, None, *rest, None
