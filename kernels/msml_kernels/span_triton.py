"""The steps of `span` in Triton: one program for each task, one launch forward and one in reverse.

A task of up to 16 ways, and 64 ways and support images together, is one tile, which a program HOLDS in
registers from step to step. A larger one is walked in tiles of BLOCK columns, so that registers do not grow
with s. Its state passes through memory, with a barrier between each store and the loads that follow it.

Sizes and step counts are arguments, so a kernel is compiled once for each padded size.
"""

# Triton reads the annotations of a kernel, so only its constants have them.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from msml_kernels.backends import TRITON_OPTIONS, exact_dtype, needs_grad, no_autocast, refuse_create_graph
from msml_kernels.reference import Loop
from msml_kernels.tiles import load_tile, load_transposed, softmax, stage_table, store_tile

HELD_WAYS, HELD_COLUMNS = 16, 64


@triton.jit(do_not_specialize=["N", "S", "steps", "stages"])
def head_forward(
    gram,  # [tasks, M, S]
    targets,  # [tasks, N, S]
    rates,  # [steps]
    prior,  # []
    stage_after,  # [steps + 1], int32
    states,  # [tasks, kept + 1, N, M + 1], a ring whose first slot holds the start
    products,  # [tasks, kept, N, S]
    errors,  # [tasks, kept, N, S]
    outputs,  # [tasks, stages, N, M + 1]
    N,
    S,
    steps,
    stages,
    KEEP: tl.constexpr,  # whether a reverse pass will follow: all steps are then kept, and otherwise one
    STIEFEL: tl.constexpr,
    WAYS: tl.constexpr,  # N, S and M, padded
    SUPPORT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    HOLDS: tl.constexpr = WIDTH == BLOCK
    STORES: tl.constexpr = KEEP or not HOLDS
    M, kept = N + S, steps if KEEP else 1
    size, task = N * (M + 1), tl.program_id(0).to(tl.int64)
    ways, block = tl.arange(0, WAYS), tl.arange(0, BLOCK)
    bias_at = ways * (M + 1) + M
    gram, targets, states = gram + task * M * S, targets + task * N * S, states + task * (kept + 1) * size
    g, bias = tl.load(prior), tl.load(states + bias_at, mask=ways < N, other=0.0)
    coef, gram_tile = load_tile(states, ways, block, N, M, M + 1), load_tile(gram, block, block, M, S, S)
    target, error = load_tile(targets, ways, block, N, S, S), tl.zeros((WAYS, BLOCK), tl.float32)
    step = 0
    while step < steps:
        state, following = states + step % (kept + 1) * size, states + (step + 1) % (kept + 1) * size
        slot = (task * kept + step % kept) * N * S
        rate, stage = tl.load(rates + step), tl.load(stage_after + step + 1)

        mix = tl.zeros((WAYS, WAYS), tl.float32)  # Z E^T
        error_sum = tl.zeros((WAYS,), tl.float32)
        for i in range(0, SUPPORT, BLOCK):
            product = tl.zeros((WAYS, BLOCK), tl.float32)
            for j in range(0, WIDTH, BLOCK):
                if not HOLDS:
                    coef = load_tile(state, ways, j + block, N, M, M + 1)
                    gram_tile = load_tile(gram, j + block, i + block, M, S, S)
                product = tl.dot(coef, gram_tile, product, input_precision="ieee")
            if not HOLDS:
                target = load_tile(targets, ways, i + block, N, S, S)
            chances = softmax(product + bias[:, None], ways[:, None] < N)
            error = tl.where(i + block[None, :] < S, chances - target, 0.0)
            error_sum += tl.sum(error, 1)
            if STORES:
                store_tile(errors + slot, ways, i + block, N, S, S, error)
            if STIEFEL:
                mix = tl.dot(product, tl.trans(error), mix, input_precision="ieee")
            if STIEFEL and KEEP:
                store_tile(products + slot, ways, i + block, N, S, S, product)
        if not HOLDS:
            tl.debug_barrier()

        output = outputs + (task * stages + stage) * size
        for k in range(0, WIDTH, BLOCK):
            if not HOLDS:
                coef = load_tile(state, ways, k + block, N, M, M + 1)
                error = load_tile(errors + slot, ways, k + block, N, S, S)
            direction = tl.dot(mix, coef, -error, input_precision="ieee") if STIEFEL else -error
            coef = g * coef + rate * direction
            if STORES:
                store_tile(following, ways, k + block, N, M, M + 1, coef)
            if stage >= 0:
                store_tile(output, ways, k + block, N, M, M + 1, coef)
        bias = g * bias - rate * error_sum
        if KEEP:
            tl.store(following + bias_at, bias, mask=ways < N)
        if stage >= 0:
            tl.store(output + bias_at, bias, mask=ways < N)
        if not HOLDS:
            tl.debug_barrier()
        step += 1


@triton.jit(do_not_specialize=["N", "S", "steps", "stages"])
def head_reverse(
    gram,
    targets,
    rates,
    prior,
    stage_after,
    states,
    products,
    errors,
    d_outputs,  # [tasks, stages, N, M + 1]
    d_states,  # [tasks, 2, N, M + 1], a ring whose slot steps % 2 holds the last stage's gradient
    d_products,  # [tasks, steps, N, S]
    d_scalars,  # [tasks, steps, 2]: each step's share in the gradients of its rate and of the prior
    N,
    S,
    steps,
    stages,
    STIEFEL: tl.constexpr,
    SECOND_ORDER: tl.constexpr,
    WAYS: tl.constexpr,
    SUPPORT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    HOLDS: tl.constexpr = WIDTH == BLOCK
    M = N + S
    size, task = N * (M + 1), tl.program_id(0).to(tl.int64)
    ways, block = tl.arange(0, WAYS), tl.arange(0, BLOCK)
    bias_at = ways * (M + 1) + M
    gram, targets, d_states = gram + task * M * S, targets + task * N * S, d_states + task * 2 * size
    g, d_bias = tl.load(prior), tl.load(d_states + steps % 2 * size + bias_at, mask=ways < N, other=0.0)
    d_coef = load_tile(d_states + steps % 2 * size, ways, block, N, M, M + 1)
    gram_t, target = load_transposed(gram, block, block, M, S, S), load_tile(targets, ways, block, N, S, S)
    d_product, step = tl.zeros((WAYS, BLOCK), tl.float32), steps
    while step > 0:
        step -= 1
        state = states + (task * (steps + 1) + step) * size
        d_following, d_state = d_states + (step + 1) % 2 * size, d_states + step % 2 * size
        slot = (task * steps + step) * N * S
        rate, stage = tl.load(rates + step), tl.load(stage_after + step)

        d_mix = tl.zeros((WAYS, WAYS), tl.float32)  # its trace is the prior's gradient through C
        for j in range(0, WIDTH, BLOCK):
            if not HOLDS:
                d_coef = load_tile(d_following, ways, j + block, N, M, M + 1)
            coef_t = load_transposed(state, ways, j + block, N, M, M + 1)
            d_mix = tl.dot(d_coef, coef_t, d_mix, input_precision="ieee")
        d_prior = tl.sum(tl.where(ways[:, None] == ways[None, :], d_mix, 0.0), 1)
        d_prior += d_bias * tl.load(state + bias_at, mask=ways < N, other=0.0)

        mix_t = tl.zeros((WAYS, WAYS), tl.float32)  # E Z^T
        d_rate = tl.zeros((WAYS,), tl.float32)
        d_logits_sum = tl.zeros((WAYS,), tl.float32)
        for i in range(0, SUPPORT, BLOCK):
            if not HOLDS:
                d_coef = load_tile(d_following, ways, i + block, N, S, M + 1)
                target = load_tile(targets, ways, i + block, N, S, S)
            # d_error leaves out the factor `rate`. Past column S it meets only zeros.
            error, d_error = load_tile(errors + slot, ways, i + block, N, S, S), -d_coef - d_bias[:, None]
            d_product = tl.zeros((WAYS, BLOCK), tl.float32)
            if STIEFEL:
                product = load_tile(products + slot, ways, i + block, N, S, S)
                mix_t = tl.dot(error, tl.trans(product), mix_t, input_precision="ieee")
                d_error = tl.dot(tl.trans(d_mix), product, d_error, input_precision="ieee")
                d_product = tl.dot(d_mix, error, d_product, input_precision="ieee")
            d_rate += tl.sum(d_error * error, 1)
            if SECOND_ORDER:
                chances = error + target
                d_logits = chances * (d_error - tl.sum(chances * d_error, 0)[None, :])
                d_logits_sum += tl.sum(d_logits, 1)
                d_product += d_logits
            d_product *= rate
            store_tile(d_products + slot, ways, i + block, N, S, S, d_product)
        tl.store(d_scalars + (task * steps + step) * 2, tl.sum(d_rate, 0))
        tl.store(d_scalars + (task * steps + step) * 2 + 1, tl.sum(d_prior, 0))
        if not HOLDS:
            tl.debug_barrier()

        d_output = d_outputs + (task * stages + stage) * size
        for k in range(0, WIDTH, BLOCK):
            if not HOLDS:
                d_coef = load_tile(d_following, ways, k + block, N, M, M + 1)
            d_coef = (
                tl.dot(rate * mix_t, d_coef, g * d_coef, input_precision="ieee") if STIEFEL else g * d_coef
            )
            for c in range(0, SUPPORT, BLOCK):
                if not HOLDS:
                    d_product = load_tile(d_products + slot, ways, c + block, N, S, S)
                    gram_t = load_transposed(gram, k + block, c + block, M, S, S)
                d_coef = tl.dot(d_product, gram_t, d_coef, input_precision="ieee")
            if stage >= 0:
                d_coef += load_tile(d_output, ways, k + block, N, M, M + 1)
            if not HOLDS:
                store_tile(d_state, ways, k + block, N, M, M + 1, d_coef)
        d_bias = g * d_bias + rate * d_logits_sum
        if stage >= 0:
            d_bias += tl.load(d_output + bias_at, mask=ways < N, other=0.0)
        if not HOLDS:
            tl.debug_barrier()
    if HOLDS:
        store_tile(d_states, ways, block, N, M, M + 1, d_coef)
    tl.store(d_states + bias_at, d_bias, mask=ways < N)


def descend(*tensors: Tensor, loop: Loop) -> Tensor:
    """As `span_torch.descend`, in float32 and without `retract`."""
    return _Descend.apply(*(tensor.contiguous() for tensor in tensors), loop, needs_grad(*tensors))


def _settings(n: int, s: int, loop: Loop) -> dict[str, int]:
    """What both kernels take. tl.dot takes no side under 16."""
    ways, held = max(16, triton.next_power_of_2(n)), n <= HELD_WAYS and n + s <= HELD_COLUMNS
    block = max(16, triton.next_power_of_2(n + s)) if held else 32
    padded = {"WAYS": ways, "SUPPORT": s + -s % block, "WIDTH": n + s + -(n + s) % block, "BLOCK": block}
    shape = {"N": n, "S": s, "steps": loop.stages[-1], "stages": len(loop.stages), "STIEFEL": loop.stiefel}
    return {**shape, **padded, "num_warps": 4 if ways * block <= 256 else 8, **TRITON_OPTIONS}


class _Descend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        gram: Tensor,
        targets: Tensor,
        start: Tensor,
        rates: Tensor,
        prior: Tensor,
        loop: Loop,
        keep: bool,
    ) -> Tensor:
        tasks, n, s = targets.shape
        kept = len(rates) if keep else 1
        states = start.new_empty(tasks, kept + 1, *start.shape[1:])
        states[:, 0] = start
        history = states, start.new_empty(tasks, kept, n, s), start.new_empty(tasks, kept, n, s)
        outputs = start.new_empty(tasks, len(loop.stages), *start.shape[1:])
        inputs, table = (gram, targets, rates, prior), stage_table(loop.stages, gram.device)
        with torch.cuda.device_of(gram):
            head_forward[(tasks,)](*inputs, table, *history, outputs, KEEP=keep, **_settings(n, s, loop))
        ctx.save_for_backward(*inputs, *history)
        ctx.loop = loop
        return outputs

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        *inputs, states, products, errors = ctx.saved_tensors
        (tasks, steps, n, s), device, loop = errors.shape, errors.device, ctx.loop
        d_states = states.new_empty(tasks, 2, *states.shape[2:])
        d_states[:, steps % 2] = d_outputs[:, -1]
        d_products, d_scalars = torch.empty_like(errors), errors.new_empty(tasks, steps, 2)
        with torch.cuda.device_of(errors):
            head_reverse[(tasks,)](
                *(*inputs, stage_table(loop.stages, device), states, products, errors),
                *(d_outputs.contiguous(), d_states, d_products, d_scalars),
                SECOND_ORDER=loop.second_order,
                **_settings(n, s, loop),
            )
        # No step waits for the Gram matrix's gradient, so one product sums it over all steps.
        dtype = exact_dtype(torch.float32, device)
        with no_autocast(device):
            d_gram = states[:, :steps, :, :-1].flatten(1, 2).mT.to(dtype) @ d_products.flatten(1, 2).to(dtype)
        d_rates, d_prior = d_scalars.sum(0).unbind(1)
        return d_gram.float(), None, d_states[:, 0], d_rates, d_prior.sum(), None, None
