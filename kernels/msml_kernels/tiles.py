"""What the Triton kernels of the inner loops share."""

# Triton reads the annotations of a kernel, so only its constants have them.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def load_tile(matrix, rows, columns, height, width, pitch):
    """A tile of a row-major matrix, zero outside height x width."""
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return tl.load(matrix + (rows[:, None] * pitch + columns[None, :]), mask=inside, other=0.0)


@triton.jit
def load_transposed(matrix, rows, columns, height, width, pitch):
    inside = (rows[None, :] < height) & (columns[:, None] < width)
    return tl.load(matrix + (rows[None, :] * pitch + columns[:, None]), mask=inside, other=0.0)


@triton.jit
def store_tile(matrix, rows, columns, height, width, pitch, tile):
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(matrix + (rows[:, None] * pitch + columns[None, :]), tile, mask=inside)


@triton.jit
def softmax(logits, real):
    """Down each column, over the rows that are `real`."""
    logits = tl.where(real, logits, float("-inf"))
    odds = tl.exp(logits - tl.max(logits, 0)[None, :])
    return odds / tl.sum(odds, 0)[None, :]


@functools.cache
def stage_table(stages: tuple[int, ...], device: torch.device) -> Tensor:
    """For 0..T steps done, the stage that ends there, or -1. Filled in place: a copy would stall a GPU."""
    table = torch.full((stages[-1] + 1,), -1, dtype=torch.int32, device=device)
    for stage, step in enumerate(stages):
        table[step].fill_(stage)
    return table
