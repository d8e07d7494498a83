"""3x3 convolution by Winograd's minimal filtering, for the CPU, where direct convolution is all arithmetic.

A tile of m x m outputs takes (m + 2)^2 products for each pair of channels instead of 9 m^2: 5.4 times fewer
at m = 7. Every step is a matrix product or a copy, so derivatives of any order are just as cheap.
In float32 the result is exact to 1e-5 of its size at m = 7, and to 1e-6 at m = 5.
"""

import functools
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FEWEST_PIXELS = 900  # in a batch; with fewer, or with few channels, the transforms cost more than they save
FILTER_COST = 30  # transforming the filter takes about as long as so many tiles


def suits(x: Tensor, weight: Tensor, fewest_channels: int = 32) -> bool:
    """Whether it beats direct convolution, for weight [out, in, k, k] at stride 1 and padding 1."""
    large = min(weight.shape[:2]) >= fewest_channels and x.numel() >= FEWEST_PIXELS * x.shape[1]
    exact = x.itemsize >= 4 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and exact and weight.shape[2:] == (3, 3) and large


def convolve(x: Tensor, weight: Tensor, largest_tile: int = 7) -> Tensor:
    """x [images, in, h, w], weight [out, in, 3, 3] -> [images, out, h, w], channels last in memory"""
    images, inputs, height, width = x.shape

    def cost(m: int) -> int:
        return (images * _count(height, m) * _count(width, m) + FILTER_COST) * (m + 2) ** 2

    m = min(range(2, largest_tile + 1), key=cost)
    for_input, for_filter, for_output = _transforms(m, x.dtype)
    tiles = _both_ways(for_input, _Cut.apply(x.movedim(1, -1), m)).view((m + 2) ** 2, -1, inputs)
    filters = (for_filter @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(len(tiles), inputs, -1)
    rows, columns = _count(height, m), _count(width, m)
    result = _both_ways(for_output, torch.bmm(tiles, filters)).view(m, m, images, rows, columns, -1)
    result = result.permute(2, 3, 0, 4, 1, 5).reshape(images, rows * m, columns * m, -1)
    if result.shape[1:3] != (height, width):
        result = result[:, :height, :width]
    return result.contiguous().movedim(-1, 1)


def _count(size: int, m: int) -> int:
    return -(-size // m)


@functools.cache
def _transforms(m: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """For the input [m + 2, m + 2], the filter [(m + 2)^2, 9] and the output [m, m + 2].

    The polynomials are evaluated at points spread evenly over the projective line, which keeps the
    interpolation well conditioned.
    """
    with torch.inference_mode(False):
        angles = torch.arange(m + 2, dtype=torch.float64)[:, None] * math.pi / (m + 2)
        whole, taps, outputs = (
            angles.sin() ** torch.arange(size) * angles.cos() ** torch.arange(size).flip(0)
            for size in (m + 2, 3, m)
        )
        return whole.inverse().T.to(dtype), torch.kron(taps, taps).to(dtype), outputs.T.to(dtype)


def _both_ways(matrix: Tensor, tiles: Tensor) -> Tensor:
    """matrix [j, k] along the rows and the columns of tiles [k * k, ...] -> [j, j, rest]"""
    j, k = matrix.shape
    return torch.bmm(matrix.expand(j, j, k), (matrix @ tiles.view(k, -1)).view(j, k, -1))


def _windows(padded: Tensor, m: int) -> Tensor:
    return padded.unfold(1, m + 2, m).unfold(2, m + 2, m).permute(4, 5, 0, 1, 2, 3)


class _Cut(torch.autograd.Function):
    """[images, h, w, channels] -> overlapping tiles [m + 2, m + 2, images, rows, columns, channels]"""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, m: int) -> Tensor:
        height, width = x.shape[1:3]
        return _windows(F.pad(x, (0, 0, 1, 1 + -width % m, 1, 1 + -height % m)), m).contiguous()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.size = inputs[0].shape[1:3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Join.apply(grad, *ctx.size), None


class _Join(torch.autograd.Function):
    """The transpose of _Cut: tiles add up where they overlap. Autograd's own rule for this is slow."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tiles: Tensor, height: int, width: int) -> Tensor:
        images, rows, columns, channels = tiles.shape[2:]
        m = len(tiles) - 2
        padded = tiles.new_zeros(images, rows * m + 2, columns * m + 2, channels)
        windows = _windows(padded, m)
        for part in itertools.product((slice(m), slice(m, None)), repeat=2):
            windows[part].add_(tiles[part])
        return padded[:, 1 : height + 1, 1 : width + 1]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, int], output: Tensor) -> None:
        ctx.m = len(inputs[0]) - 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Cut.apply(grad, ctx.m), None, None
