"""`stiefel_project` in Triton: one program for each matrix, one launch forward and one backward.

A program passes over the d rows twice: first it sums the n x n products, then it applies them.
Inputs may have any strides and any type; the arithmetic is float32.
"""

# Triton reads the annotations of a kernel, so only its constants have them.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from msml_kernels import reference
from msml_kernels.backends import TRITON_OPTIONS, batch_first, exact_dtype, is_traced, no_autocast


@triton.jit
def _load(
    matrices, strides, first, D: tl.constexpr, N: tl.constexpr, WAYS: tl.constexpr, BLOCK: tl.constexpr
):
    """BLOCK rows of this program's matrix, zero outside it."""
    rows = (first + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    columns = tl.arange(0, WAYS).to(tl.int64)[None, :]
    at = tl.program_id(0).to(tl.int64) * strides[0] + rows * strides[1] + columns * strides[2]
    return tl.load(matrices + at, mask=(rows < D) & (columns < N), other=0.0).to(tl.float32)


@triton.jit
def _store(matrices, tile, first, D: tl.constexpr, N: tl.constexpr, WAYS: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns = (first + tl.arange(0, BLOCK))[:, None], tl.arange(0, WAYS)[None, :]
    at = (tl.program_id(0).to(tl.int64) * D + rows) * N + columns
    tl.store(matrices + at, tile.to(matrices.dtype.element_ty), mask=(rows < D) & (columns < N))


@triton.jit
def project_forward(
    weight,
    grad,
    projected,
    weight_strides,
    grad_strides,
    D: tl.constexpr,
    N: tl.constexpr,
    WAYS: tl.constexpr,  # N, padded
    BLOCK: tl.constexpr,
):
    """G - W (G^T W)."""
    gw = tl.zeros((WAYS, WAYS), tl.float32)
    for i in range(0, D, BLOCK):
        w = _load(weight, weight_strides, i, D, N, WAYS, BLOCK)
        g = _load(grad, grad_strides, i, D, N, WAYS, BLOCK)
        gw = tl.dot(tl.trans(g), w, gw, input_precision="ieee")
    for j in range(0, D, BLOCK):
        w = _load(weight, weight_strides, j, D, N, WAYS, BLOCK)
        g = _load(grad, grad_strides, j, D, N, WAYS, BLOCK)
        _store(projected, g - tl.dot(w, gw, input_precision="ieee"), j, D, N, WAYS, BLOCK)


@triton.jit
def project_backward(
    weight,
    grad,
    d_projected,
    d_weight,
    d_grad,
    weight_strides,
    grad_strides,
    d_strides,
    D: tl.constexpr,
    N: tl.constexpr,
    WAYS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """For the result's gradient V: -V (W^T G) - G (W^T V) for the weight, and V - W (V^T W) for G."""
    wg = tl.zeros((WAYS, WAYS), tl.float32)
    wv = tl.zeros((WAYS, WAYS), tl.float32)
    for i in range(0, D, BLOCK):
        w_t = tl.trans(_load(weight, weight_strides, i, D, N, WAYS, BLOCK))
        wg = tl.dot(w_t, _load(grad, grad_strides, i, D, N, WAYS, BLOCK), wg, input_precision="ieee")
        wv = tl.dot(w_t, _load(d_projected, d_strides, i, D, N, WAYS, BLOCK), wv, input_precision="ieee")
    for j in range(0, D, BLOCK):
        w = _load(weight, weight_strides, j, D, N, WAYS, BLOCK)
        g = _load(grad, grad_strides, j, D, N, WAYS, BLOCK)
        v = _load(d_projected, d_strides, j, D, N, WAYS, BLOCK)
        both = tl.dot(v, wg, tl.dot(g, wv, input_precision="ieee"), input_precision="ieee")
        _store(d_weight, -both, j, D, N, WAYS, BLOCK)
        _store(d_grad, v - tl.dot(w, tl.trans(wv), input_precision="ieee"), j, D, N, WAYS, BLOCK)


def project(weight: Tensor, grad: Tensor) -> Tensor:
    """For tensors of one shape and type."""
    return _Project.apply(weight, grad) if is_traced(weight, grad) else _Project.forward(weight, grad)


def _launch(kernel: Any, inputs: Sequence[Tensor], results: int) -> list[Tensor]:
    d, n = inputs[0].shape[-2:]
    outputs = [inputs[0].new_empty(inputs[0].shape) for _ in range(results)]
    stacks = [tensor.reshape(-1, d, n) for tensor in inputs]
    ways = max(16, triton.next_power_of_2(n))  # tl.dot takes no side under 16
    settings = {"D": d, "N": n, "WAYS": ways, "BLOCK": 1024 // ways, "num_warps": 8, **TRITON_OPTIONS}
    with torch.cuda.device_of(inputs[0]):
        kernel[(len(stacks[0]),)](*stacks, *outputs, *(stack.stride() for stack in stacks), **settings)
    return outputs


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(weight: Tensor, grad: Tensor) -> Tensor:
        return _launch(project_forward, (weight, grad), 1)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_projected: Tensor) -> tuple[Tensor, Tensor]:
        return _ProjectBackward.apply(*ctx.saved_tensors, d_projected)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *tensors: Tensor) -> tuple[Tensor, int]:
        return _Project.apply(*batch_first(info.batch_size, in_dims, tensors)), 0


class _ProjectBackward(torch.autograd.Function):
    """The backward kernel, as an operation that can itself be mapped and differentiated."""

    @staticmethod
    def forward(weight: Tensor, grad: Tensor, d_projected: Tensor) -> tuple[Tensor, ...]:
        return tuple(_launch(project_backward, (weight, grad, d_projected), 2))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_weight: Tensor, d_grad: Tensor) -> tuple[Tensor, ...]:
        def gradients(weight: Tensor, grad: Tensor, d_projected: Tensor) -> tuple[Tensor, Tensor]:
            return torch.func.vjp(reference.stiefel_project, weight, grad)[1](d_projected)

        dtype = exact_dtype(torch.float32, d_weight.device)
        with no_autocast(d_weight.device):
            pull_back = torch.func.vjp(gradients, *(tensor.to(dtype) for tensor in ctx.saved_tensors))[1]
            return tuple(
                part.to(d_weight.dtype) for part in pull_back((d_weight.to(dtype), d_grad.to(dtype)))
            )

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *tensors: Tensor) -> tuple[tuple, tuple[int, int]]:
        return _ProjectBackward.apply(*batch_first(info.batch_size, in_dims, tensors)), (0, 0)
