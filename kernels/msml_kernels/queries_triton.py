"""The steps of `queries` in Triton: one program for each task, one launch forward and one in reverse.

A program holds its task's n x m matrices whole. A product that sums over m reads its factors from memory, a
few columns at a time, so a barrier stands between each store and the product that follows it.
"""

# Triton reads the annotations of a kernel, so only its constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from msml_kernels import queries, reference
from msml_kernels.backends import TRITON_OPTIONS, exact_dtype, no_autocast, refuse_create_graph
from msml_kernels.reference import Loop
from msml_kernels.tiles import load_tile, load_transposed, softmax, stage_table, store_tile

VOTE_FLOOR, SHARE_FLOOR = tl.constexpr(reference.VOTE_FLOOR), tl.constexpr(reference.SHARE_FLOOR)
TINY, BLOCK = tl.constexpr(queries.TINY), tl.constexpr(16)


@triton.jit
def _times(left, right, N, M, WAYS: tl.constexpr, WIDTH: tl.constexpr):
    """left (N x M) times right (M x M), both in memory."""
    total, j = tl.zeros((WAYS, WIDTH), tl.float32), 0
    while j < M:
        tile = load_tile(left, tl.arange(0, WAYS), tl.arange(0, BLOCK) + j, N, M, M)
        rows = load_tile(right, tl.arange(0, BLOCK) + j, tl.arange(0, WIDTH), M, M, M)
        total = tl.dot(tile, rows, total, input_precision="ieee")
        j += BLOCK
    return total


@triton.jit
def _overlaps(left, right, N, M, WAYS: tl.constexpr):
    """left times the transpose of right, both N x M and in memory."""
    ways, total, j = tl.arange(0, WAYS), tl.zeros((WAYS, WAYS), tl.float32), 0
    while j < M:
        block = tl.arange(0, BLOCK) + j
        tile = load_tile(left, ways, block, N, M, M)
        total = tl.dot(tile, load_transposed(right, ways, block, N, M, M), total, input_precision="ieee")
        j += BLOCK
    return total


@triton.jit
def _rows(matrix):
    return tl.sum(matrix, 1)[:, None]


@triton.jit(do_not_specialize=["S", "M", "steps", "stages"])
def queries_forward(
    gram,  # [tasks, M, M]
    neighbours,  # [tasks, M, M], zero but in the queries' columns
    lengths,  # [tasks, S]
    biases,  # [tasks, N]
    rates,  # [steps, 8]
    prior,  # []
    stage_after,  # [steps + 1], int32
    states,  # [tasks, steps + 1, 3, N, M], whose first slot holds the start
    traces,  # [tasks, steps, 2, N, M]: each step's move and votes
    scales,  # [tasks, steps, N]
    outputs,  # [tasks, stages, N, M]
    N: tl.constexpr,
    S,
    M,
    steps,
    stages,
    STIEFEL: tl.constexpr,
    WAYS: tl.constexpr,  # N, padded
    WIDTH: tl.constexpr,  # M, padded
):
    size = N * M
    task = tl.program_id(0).to(tl.int64)
    ways, images = tl.arange(0, WAYS), tl.arange(0, WIDTH)
    real, asked = ways[:, None] < N, (images[None, :] >= S) & (images[None, :] < M - N)
    length = tl.load(lengths + task * S + images, mask=images < S, other=0.0)[None, :]
    bias = tl.load(biases + task * N + ways, mask=ways < N, other=0.0)[:, None]
    step = 0
    while step < steps:
        state = states + (task * (steps + 1) + step) * (3 * size)
        following, trace = state + 3 * size, traces + (task * steps + step) * (2 * size)
        terms = rates + 8 * step
        rate, pull, mass, heat = tl.load(terms), tl.load(terms + 1), tl.load(terms + 2), tl.load(terms + 3)
        vote, keep, tight, even = (
            tl.load(terms + 4),
            tl.load(terms + 5),
            tl.load(terms + 6),
            tl.load(terms + 7),
        )

        labels = load_tile(state + 2 * size, ways, images, N, M, M)
        chances = softmax(length * load_tile(state + size, ways, images, N, M, M) + bias, real)
        move = rate * length * (labels - chances) + pull * labels / tl.where(real, _rows(labels) + mass, 1.0)
        store_tile(trace, ways, images, N, M, M, move)
        tl.debug_barrier()

        coef = load_tile(state, ways, images, N, M, M)
        moved = tl.load(prior) * coef + move
        if STIEFEL:
            moved = tl.dot(-_overlaps(state + size, trace, N, M, WAYS), coef, moved, input_precision="ieee")
        store_tile(following, ways, images, N, M, M, moved)
        tl.debug_barrier()
        cosines = _times(following, gram + task * (M * M), N, M, WAYS, WIDTH)
        tl.debug_barrier()
        scale = tl.rsqrt(tl.maximum(tl.sum(moved * cosines, 1), TINY))
        cosines *= scale[:, None]
        tl.store(scales + (task * steps + step) * N + ways, scale, mask=ways < N)
        store_tile(following, ways, images, N, M, M, moved * scale[:, None])
        store_tile(following + size, ways, images, N, M, M, cosines)

        votes = _times(state + 2 * size, neighbours + task * (M * M), N, M, WAYS, WIDTH) + VOTE_FLOOR
        store_tile(trace + size, ways, images, N, M, M, votes)
        guesses = tl.where(asked, labels, 0.0)
        counts = _rows(guesses)
        scores = heat * cosines + bias + vote * tl.log(votes) + keep * guesses
        scores += tight * _rows(guesses * cosines) / (counts + 1)
        scores -= even * tl.log(counts / (M - N - S) + SHARE_FLOOR)
        store_tile(
            following + 2 * size, ways, images, N, M, M, tl.where(asked, softmax(scores, real), labels)
        )
        stage = tl.load(stage_after + step + 1)
        output = outputs + (task * stages + tl.maximum(stage, 0)) * size
        store_tile(output, ways, images, tl.where(stage >= 0, N, 0), M, M, scores)
        tl.debug_barrier()
        step += 1


@triton.jit(do_not_specialize=["S", "M", "steps", "stages"])
def queries_reverse(
    gram,
    neighbours_t,  # transposed
    lengths,
    biases,
    rates,
    prior,
    stage_after,
    states,
    traces,
    scales,
    d_outputs,  # [tasks, stages, N, M]
    d_traces,  # [tasks, steps, 2, N, M]: the factors of the gradients of gram and of neighbours
    d_state,  # [tasks, 3, N, M], zero at first, and in the end the start's gradient
    d_lengths,  # [tasks, steps, S]
    d_terms,  # [tasks, steps, 10, N]: each class's share in those of the rates, the prior and the bias
    N: tl.constexpr,
    S,
    M,
    steps,
    stages,
    STIEFEL: tl.constexpr,
    WAYS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    size = N * M
    task = tl.program_id(0).to(tl.int64)
    ways, images = tl.arange(0, WAYS), tl.arange(0, WIDTH)
    real, asked = ways[:, None] < N, (images[None, :] >= S) & (images[None, :] < M - N)
    d_coefs = d_state + task * (3 * size)
    step = steps
    while step > 0:
        step -= 1
        slot, terms = task * steps + step, rates + 8 * step
        state = states + (task * (steps + 1) + step) * (3 * size)
        following, trace, d_trace = state + 3 * size, traces + slot * (2 * size), d_traces + slot * (2 * size)
        shares = d_terms + slot * (10 * N) + ways[:, None]
        heat, vote, keep = tl.load(terms + 3), tl.load(terms + 4), tl.load(terms + 5)

        # Back through the new labels.
        stage = tl.load(stage_after + step + 1)
        d_output = d_outputs + (task * stages + tl.maximum(stage, 0)) * size
        new = tl.where(asked, load_tile(following + 2 * size, ways, images, N, M, M), 0.0)
        d_scores = new * load_tile(d_coefs + 2 * size, ways, images, N, M, M)
        d_scores -= new * tl.sum(d_scores, 0)[None, :]
        d_scores += load_tile(d_output, ways, images, tl.where(stage >= 0, N, 0), M, M)
        votes = tl.maximum(load_tile(trace + size, ways, images, N, M, M), VOTE_FLOOR)
        store_tile(d_trace + size, ways, images, N, M, M, vote * d_scores / votes)
        tl.store(shares + 4 * N, _rows(d_scores * tl.log(votes)), mask=real)
        guesses = tl.where(asked, load_tile(state + 2 * size, ways, images, N, M, M), 0.0)
        cosines = load_tile(following + size, ways, images, N, M, M)
        counts, d_bias = _rows(guesses), _rows(d_scores)
        tightness, share = _rows(guesses * cosines) / (counts + 1), counts / (M - N - S) + SHARE_FLOOR
        tl.store(shares + 3 * N, _rows(d_scores * cosines), mask=real)
        tl.store(shares + 5 * N, _rows(d_scores * guesses), mask=real)
        tl.store(shares + 6 * N, d_bias * tightness, mask=real)
        tl.store(shares + 7 * N, -d_bias * tl.log(share), mask=real)
        d_tight = tl.load(terms + 6) * d_bias / (counts + 1)
        d_counts = -tl.load(terms + 7) * d_bias / (share * (M - N - S)) - d_tight * tightness
        d_labels = keep * d_scores + d_tight * cosines + d_counts

        # Back through the scaling to unit length.
        d_cosines = load_tile(d_coefs + size, ways, images, N, M, M) + heat * d_scores + d_tight * guesses
        coef, d_coef = load_tile(following, ways, images, N, M, M), load_tile(d_coefs, ways, images, N, M, M)
        along = 0.5 * _rows(d_coef * coef + d_cosines * cosines)
        store_tile(d_trace, ways, images, N, M, M, d_cosines - along * coef)
        d_move = d_coef - along * cosines
        tl.debug_barrier()
        d_labels += _times(d_trace + size, neighbours_t + task * (M * M), N, M, WAYS, WIDTH)
        d_move += _times(d_trace, gram + task * (M * M), N, M, WAYS, WIDTH)
        d_move *= tl.load(scales + slot * N + ways, mask=ways < N, other=0.0)[:, None]

        # Back through the step.
        tl.store(shares + 8 * N, _rows(d_move * load_tile(state, ways, images, N, M, M)), mask=real)
        d_coef, d_cosines = tl.load(prior) * d_move, tl.zeros((WAYS, WIDTH), tl.float32)
        cosines = load_tile(state + size, ways, images, N, M, M)
        if STIEFEL:
            store_tile(d_coefs, ways, images, N, M, M, d_move)
            tl.debug_barrier()
            d_mix = -_overlaps(d_coefs, state, N, M, WAYS)
            d_coef = tl.dot(
                -_overlaps(trace, state + size, N, M, WAYS), d_move, d_coef, input_precision="ieee"
            )
            d_cosines = tl.dot(d_mix, load_tile(trace, ways, images, N, M, M), input_precision="ieee")
            d_move = tl.dot(tl.trans(d_mix), cosines, d_move, input_precision="ieee")
            tl.debug_barrier()
        store_tile(d_coefs, ways, images, N, M, M, d_coef)
        labels = load_tile(state + 2 * size, ways, images, N, M, M)
        rate, pull = tl.load(terms), tl.load(terms + 1)
        total = tl.where(real, _rows(labels) + tl.load(terms + 2), 1.0)
        d_pull = _rows(d_move * labels) / total
        d_labels += pull * (d_move - d_pull) / total
        store_tile(d_coefs + 2 * size, ways, images, N, M, M, d_labels)
        length = tl.load(lengths + task * S + images, mask=images < S, other=0.0)[None, :]
        bias = tl.load(biases + task * N + ways, mask=ways < N, other=0.0)[:, None]
        chances = softmax(length * cosines + bias, real)
        d_error = d_move * (labels - chances)
        d_logits = -rate * length * d_move * chances
        d_logits -= chances * tl.sum(d_logits, 0)[None, :]
        store_tile(d_coefs + size, ways, images, N, M, M, d_cosines + length * d_logits)
        tl.store(
            d_lengths + slot * S + images, tl.sum(rate * d_error + d_logits * cosines, 0), mask=images < S
        )
        tl.store(shares, _rows(length * d_error), mask=real)
        tl.store(shares + N, d_pull, mask=real)
        tl.store(shares + 2 * N, -pull * d_pull / total, mask=real)
        tl.store(shares + 9 * N, d_bias + _rows(d_logits), mask=real)
        tl.debug_barrier()


def descend(gram: Tensor, neighbours: Tensor, lengths: Tensor, *rest: Tensor, loop: Loop) -> Tensor:
    """As `queries.descend`, in float32 and with at least one query."""
    s, q = lengths.shape[1], neighbours.shape[2]
    n = gram.shape[1] - s - q
    tensors = (gram, torch.nn.functional.pad(neighbours, (s, n, 0, n)), lengths, *rest)
    scores: Tensor = _Descend.apply(*(tensor.contiguous() for tensor in tensors), loop)
    return scores[..., s : s + q]


def _settings(n: int, s: int, m: int, loop: Loop) -> dict[str, int]:
    """What both kernels take. tl.dot takes no side under 16."""
    width = max(16, triton.next_power_of_2(m))
    shape = {"N": n, "S": s, "M": m, "steps": loop.stages[-1], "stages": len(loop.stages)}
    return {**shape, "STIEFEL": loop.stiefel, "WAYS": 16, "WIDTH": width, "num_warps": 8, **TRITON_OPTIONS}


class _Descend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        gram, neighbours, lengths, bias, start, rates, prior, loop = arguments
        (tasks, _, n, m), steps = start.shape, len(rates)
        states = start.new_empty(tasks, steps + 1, 3, n, m)
        states[:, 0] = start
        history = states, start.new_empty(tasks, steps, 2, n, m), start.new_empty(tasks, steps, n)
        outputs = start.new_empty(tasks, len(loop.stages), n, m)
        inputs = gram, neighbours, lengths, bias, rates, prior
        ctx.table, ctx.settings = (
            stage_table(loop.stages, gram.device),
            _settings(n, lengths.shape[1], m, loop),
        )
        with torch.cuda.device_of(gram):
            queries_forward[(tasks,)](*inputs, ctx.table, *history, outputs, **ctx.settings)
        ctx.save_for_backward(*inputs, *history)
        return outputs

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        gram, neighbours, lengths, *inputs, states, traces, scales = ctx.saved_tensors
        tasks, steps, n = scales.shape
        d_traces, d_start = torch.empty_like(traces), states.new_zeros(tasks, *states.shape[2:])
        d_lengths, d_terms = (
            states.new_empty(tasks, steps, lengths.shape[1]),
            states.new_empty(tasks, steps, 10, n),
        )
        with torch.cuda.device_of(gram):
            queries_reverse[(tasks,)](
                *(gram, neighbours.mT.contiguous(), lengths, *inputs, ctx.table, states, traces, scales),
                *(d_outputs.contiguous(), d_traces, d_start, d_lengths, d_terms),
                **ctx.settings,
            )
        # No step waits for the gradients of the two m x m matrices, so a product sums each over all steps.
        dtype = exact_dtype(torch.float32, gram.device)
        with no_autocast(gram.device):
            d_gram, d_neighbours = (
                (left.flatten(1, 2).mT.to(dtype) @ right.flatten(1, 2).to(dtype)).float()
                for left, right in zip((states[:, 1:, 0], states[:, :-1, 2]), d_traces.unbind(2), strict=True)
            )
        d_rates, d_prior, d_bias = (
            d_terms[:, :, :8].sum((0, 3)),
            d_terms[:, :, 8].sum(),
            d_terms[:, :, 9].sum(1),
        )
        return d_gram, d_neighbours, d_lengths.sum(1), d_bias, d_start, d_rates, d_prior, None
