"""Convolution with a filter for each task, and a second derivative made of first-order kernels.

PyTorch's own second derivative loops over a convolution's groups, and so over tasks, and finds the filter's
gradient by a slow convolution that has the batch for its channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dist_msml.models import winograd
from msml_kernels.backends import batch_first

Pair = int | Sequence[int]


@dataclass(frozen=True)
class Geometry:
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.conv2d(x, weight, None, self.stride, self.padding, self.dilation, self.groups)

    def gradients(self, grad: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Any]:
        """Those of the input and of the filter, each None unless wanted."""
        layout = (self.stride, self.padding, self.dilation, False, [0, 0], self.groups)
        found = torch.ops.aten.convolution_backward(grad, x, weight, None, *layout, [*wanted, False])
        return [value if needed else None for value, needed in zip(found[:2], wanted, strict=True)]


PLAIN = Geometry([1, 1], [1, 1], [1, 1], 1)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.conv2d`; or weight [tasks, out, in, k, k] and bias [tasks, out], for images task by task."""
    if isinstance(padding, str):
        sizes = zip(weight.shape[-2:], _pair(dilation), strict=True)
        rows, columns = (step * (size - 1) * (padding == "same") for size, step in sizes)
        if rows % 2 or columns % 2:
            input = torch.nn.functional.pad(input, (0, columns % 2, 0, rows % 2))
        padding = (rows // 2, columns // 2)
    geometry = Geometry(_pair(stride), _pair(padding), _pair(dilation), groups)
    x, weight = autocast(input), autocast(weight)
    if weight.dim() == 5 and len(weight) == 1:
        weight, bias = weight.squeeze(0), None if bias is None else bias.squeeze(0)
    if weight.dim() == 4:
        result = _shared(x, weight, geometry)
        return result if bias is None else result + bias.to(result.dtype)[:, None, None]
    result = _by_task(x.unflatten(0, (len(weight), -1)), weight, geometry)
    if bias is not None:
        result = result + bias.to(result.dtype)[:, None, :, None, None]
    return result.movedim(2, -1).flatten(0, 1).permute(0, 3, 1, 2)


def autocast(x: Tensor) -> Tensor:
    """x in the type that autocast would give to a matrix product."""
    kind = x.device.type
    if x.dtype == torch.float32 and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _pair(value: Pair) -> list[int]:
    return [value, value] if isinstance(value, int) else [value[0], value[-1]]


def _shared(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if geometry == PLAIN and winograd.suits(x, weight):
        return winograd.convolve(x, weight)
    result: Tensor = _Convolution.apply(x, weight, geometry)
    return result


def _by_task(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """x [tasks, images, in, h, w] -> [tasks, images, out, h, w], with a group of channels for each task."""
    tasks = len(weight)
    side_by_side = x.permute(1, 3, 4, 0, 2).flatten(3).permute(0, 3, 1, 2)
    filters = weight.movedim(2, -1).flatten(0, 1).permute(0, 3, 1, 2)
    result: Tensor = _Convolution.apply(
        side_by_side, filters, replace(geometry, groups=geometry.groups * tasks)
    )
    return result.unflatten(1, (tasks, -1)).transpose(0, 1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        return geometry.convolve(x, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Geometry], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.geometry = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_Gradients.apply(grad, *ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad[:2]), None

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        x, weight = batch_first(info.batch_size, dims[:2], inputs[:2])
        return _by_task(x, weight, inputs[2]), 0


class _Gradients(torch.autograd.Function):
    """Convolution is bilinear, so the derivatives of its gradients are convolutions and their gradients."""

    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(grad, x, weight)
        ctx.geometry = geometry
        return tuple(geometry.gradients(grad, x, weight, wanted))

    @staticmethod
    def backward(ctx: Any, along_x: Tensor | None, along_weight: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, x, weight = ctx.saved_tensors
        for_grad, for_x, for_weight = ctx.needs_input_grad[:3]
        pairs = ((along_x, weight), (x, along_weight)) if for_grad else ()
        terms = [ctx.geometry.convolve(a, b) for a, b in pairs if a is not None and b is not None]
        gradients = ctx.geometry.gradients(
            grad,
            x if along_x is None else along_x,
            weight if along_weight is None else along_weight,
            (for_x and along_weight is not None, for_weight and along_x is not None),
        )
        return sum(terms[1:], terms[0]) if terms else None, *gradients, None, None
