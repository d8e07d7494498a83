"""The steps of `span` in Triton: one program for each task, one launch forward and one in reverse.

A program walks over its task's matrices in tiles of BLOCK columns, so its registers do not grow with s.
The state passes from step to step through memory, where the reverse pass needs it anyway. Threads read
what other threads stored, so a barrier stands between each store and the loads that follow it.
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
from msml_kernels.tiles import load_tile, load_transposed, stage_table, store_tile


@triton.jit
def head_forward(
    gram,  # [tasks, M, S]
    targets,  # [tasks, N, S]
    rates,  # [STEPS]
    prior,  # []
    stage_after,  # [STEPS + 1], int32
    states,  # [tasks, KEPT + 1, N, M + 1], a ring whose first slot holds the start
    products,  # [tasks, KEPT, N, S]
    errors,  # [tasks, KEPT, N, S]
    outputs,  # [tasks, STAGES, N, M + 1]
    N: tl.constexpr,
    S: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    KEPT: tl.constexpr,  # STEPS if a reverse pass will follow, and otherwise 1
    STIEFEL: tl.constexpr,
    WAYS: tl.constexpr,  # N, padded
    BLOCK: tl.constexpr,
):
    M: tl.constexpr = N + S
    SIZE: tl.constexpr = N * (M + 1)
    task = tl.program_id(0).to(tl.int64)
    ways, block = tl.arange(0, WAYS), tl.arange(0, BLOCK)
    bias_at = ways * (M + 1) + M
    task_gram, task_targets = gram + task * (M * S), targets + task * (N * S)
    g = tl.load(prior)
    for step in range(STEPS):
        state = states + (task * (KEPT + 1) + step % (KEPT + 1)) * SIZE
        following = states + (task * (KEPT + 1) + (step + 1) % (KEPT + 1)) * SIZE
        slot = (task * KEPT + step % KEPT) * (N * S)
        rate = tl.load(rates + step)
        bias = tl.load(state + bias_at, mask=ways < N, other=0.0)

        mix = tl.zeros((WAYS, WAYS), tl.float32)  # Z E^T
        error_sum = tl.zeros((WAYS,), tl.float32)
        for i in range(0, S, BLOCK):
            product = tl.zeros((WAYS, BLOCK), tl.float32)
            for j in range(0, M, BLOCK):
                coef = load_tile(state, ways, j + block, N, M, M + 1)
                gram_tile = load_tile(task_gram, j + block, i + block, M, S, S)
                product = tl.dot(coef, gram_tile, product, input_precision="ieee")
            logits = tl.where(ways[:, None] < N, product + bias[:, None], float("-inf"))
            odds = tl.exp(logits - tl.max(logits, 0)[None, :])
            error = odds / tl.sum(odds, 0)[None, :] - load_tile(task_targets, ways, i + block, N, S, S)
            error = tl.where(i + block[None, :] < S, error, 0.0)
            store_tile(errors + slot, ways, i + block, N, S, S, error)
            error_sum += tl.sum(error, 1)
            if STIEFEL:
                store_tile(products + slot, ways, i + block, N, S, S, product)
                mix = tl.dot(product, tl.trans(error), mix, input_precision="ieee")
        tl.debug_barrier()

        stage = tl.load(stage_after + step + 1)
        output = outputs + (task * STAGES + tl.maximum(stage, 0)) * SIZE
        output_rows = tl.where(stage >= 0, N, 0)
        for k in range(0, M, BLOCK):
            old = load_tile(state, ways, k + block, N, M, M + 1)
            direction = -load_tile(errors + slot, ways, k + block, N, S, S)
            if STIEFEL:
                direction = tl.dot(mix, old, direction, input_precision="ieee")
            new = g * old + rate * direction
            store_tile(following, ways, k + block, N, M, M + 1, new)
            store_tile(output, ways, k + block, output_rows, M, M + 1, new)
        new_bias = g * bias - rate * error_sum
        tl.store(following + bias_at, new_bias, mask=ways < N)
        tl.store(output + bias_at, new_bias, mask=ways < output_rows)
        tl.debug_barrier()


@triton.jit
def head_reverse(
    gram,
    targets,
    rates,
    prior,
    stage_after,
    states,
    products,
    errors,
    d_outputs,  # [tasks, STAGES, N, M + 1]
    d_states,  # [tasks, 2, N, M + 1], a ring whose slot STEPS % 2 holds the last stage's gradient
    d_products,  # [tasks, STEPS, N, S]
    d_scalars,  # [tasks, STEPS, 2]: each step's share in the gradients of its rate and of the prior
    N: tl.constexpr,
    S: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    STIEFEL: tl.constexpr,
    SECOND_ORDER: tl.constexpr,
    WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    M: tl.constexpr = N + S
    SIZE: tl.constexpr = N * (M + 1)
    task = tl.program_id(0).to(tl.int64)
    ways, block = tl.arange(0, WAYS), tl.arange(0, BLOCK)
    bias_at = ways * (M + 1) + M
    task_gram, task_targets = gram + task * (M * S), targets + task * (N * S)
    g = tl.load(prior)
    for undone in range(STEPS):
        step = STEPS - 1 - undone
        state = states + (task * (STEPS + 1) + step) * SIZE
        d_following = d_states + (task * 2 + (step + 1) % 2) * SIZE
        d_state = d_states + (task * 2 + step % 2) * SIZE
        slot = (task * STEPS + step) * (N * S)
        rate = tl.load(rates + step)
        d_bias = tl.load(d_following + bias_at, mask=ways < N, other=0.0)

        d_mix = tl.zeros((WAYS, WAYS), tl.float32)  # its trace is the prior's gradient through C
        for j in range(0, M, BLOCK):
            d_coef = load_tile(d_following, ways, j + block, N, M, M + 1)
            coef_t = load_transposed(state, ways, j + block, N, M, M + 1)
            d_mix = tl.dot(d_coef, coef_t, d_mix, input_precision="ieee")
        d_prior = tl.sum(tl.where(ways[:, None] == ways[None, :], d_mix, 0.0), 1)
        d_prior += d_bias * tl.load(state + bias_at, mask=ways < N, other=0.0)

        mix_t = tl.zeros((WAYS, WAYS), tl.float32)  # E Z^T
        d_rate = tl.zeros((WAYS,), tl.float32)
        d_logits_sum = tl.zeros((WAYS,), tl.float32)
        for i in range(0, S, BLOCK):
            # d_error and d_product leave out the factor `rate`.
            error = load_tile(errors + slot, ways, i + block, N, S, S)
            d_error = -load_tile(d_following, ways, i + block, N, S, M + 1) - d_bias[:, None]
            d_product = tl.zeros((WAYS, BLOCK), tl.float32)
            if STIEFEL:
                product = load_tile(products + slot, ways, i + block, N, S, S)
                mix_t = tl.dot(error, tl.trans(product), mix_t, input_precision="ieee")
                d_error = tl.dot(tl.trans(d_mix), product, d_error, input_precision="ieee")
                d_product = tl.dot(d_mix, error, d_product, input_precision="ieee")
            d_rate += tl.sum(d_error * error, 1)
            if SECOND_ORDER:
                chances = error + load_tile(task_targets, ways, i + block, N, S, S)
                d_logits = chances * (d_error - tl.sum(chances * d_error, 0)[None, :])
                d_logits_sum += tl.sum(d_logits, 1)
                d_product += d_logits
            store_tile(d_products + slot, ways, i + block, N, S, S, rate * d_product)
        tl.store(d_scalars + (task * STEPS + step) * 2, tl.sum(d_rate, 0))
        tl.store(d_scalars + (task * STEPS + step) * 2 + 1, tl.sum(d_prior, 0))
        tl.debug_barrier()

        stage = tl.load(stage_after + step)
        d_output = d_outputs + (task * STAGES + tl.maximum(stage, 0)) * SIZE
        output_rows = tl.where(stage >= 0, N, 0)
        for k in range(0, M, BLOCK):
            d_new = load_tile(d_following, ways, k + block, N, M, M + 1)
            d_old = g * d_new + load_tile(d_output, ways, k + block, output_rows, M, M + 1)
            if STIEFEL:
                d_old = tl.dot(rate * mix_t, d_new, d_old, input_precision="ieee")
            for c in range(0, S, BLOCK):
                d_product_tile = load_tile(d_products + slot, ways, c + block, N, S, S)
                gram_t = load_transposed(task_gram, k + block, c + block, M, S, S)
                d_old = tl.dot(d_product_tile, gram_t, d_old, input_precision="ieee")
            store_tile(d_state, ways, k + block, N, M, M + 1, d_old)
        d_stage_bias = tl.load(d_output + bias_at, mask=ways < output_rows, other=0.0)
        tl.store(d_state + bias_at, g * d_bias + rate * d_logits_sum + d_stage_bias, mask=ways < N)
        tl.debug_barrier()


def descend(*tensors: Tensor, loop: Loop) -> Tensor:
    """As `span_torch.descend`, in float32 and without `retract`."""
    return _Descend.apply(*(tensor.contiguous() for tensor in tensors), loop, needs_grad(*tensors))


def _settings(n: int, s: int, loop: Loop) -> dict[str, int]:
    """What both kernels are compiled for. tl.dot takes no side under 16."""
    ways, block = max(16, triton.next_power_of_2(n)), 16 if n + s <= 16 else 32
    shape = {"N": n, "S": s, "STEPS": loop.stages[-1], "STAGES": len(loop.stages), "STIEFEL": loop.stiefel}
    return {**shape, "WAYS": ways, "BLOCK": block, "num_warps": 4 if ways == 16 else 8, **TRITON_OPTIONS}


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
            head_forward[(tasks,)](*inputs, table, *history, outputs, KEPT=kept, **_settings(n, s, loop))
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
