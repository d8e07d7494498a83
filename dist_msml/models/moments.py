"""Each task's mean and variance of a feature map, and the affine map that normalises it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def moments(x: Tensor, tasks: int, reference: int | None) -> tuple[Tensor, Tensor]:
    """x [images, channels, ...] -> mean, variance [tasks, channels] of a task's first `reference` images."""
    mean, variance = _Moments.apply(x, tasks, reference)
    return mean, variance


def affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x [images, channels, ...] times scale plus shift, both [tasks, channels], in x's type."""
    tasks, shape = len(scale), (x.shape[1],) + (1,) * (x.dim() - 2)
    if tasks == 1:
        return (x * scale.view(shape)).add_(shift.view(shape)).to(x.dtype)
    result = torch.addcmul(
        shift.view(tasks, 1, *shape), x.unflatten(0, (tasks, -1)), scale.view(tasks, 1, *shape)
    )
    return result.to(x.dtype).flatten(0, 1)


class _Moments(torch.autograd.Function):
    """In float32 or better. It keeps nothing large but x, and its gradient is one affine map of x."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, tasks: int, reference: int | None) -> tuple[Tensor, Tensor]:
        source = x.movedim(1, -1).unflatten(0, (tasks, -1))[:, :reference].flatten(1, -2)
        source = source.to(torch.promote_types(x.dtype, torch.float32))
        if not x.is_cpu:
            variance, mean = torch.var_mean(source, 1, correction=0)
            return mean, variance
        mean = source.mean(1)  # on a CPU var_mean is ten times slower than two passes
        return mean, (source - mean[:, None]).pow_(2).mean(1)

    @staticmethod
    def setup_context(
        ctx: Any, inputs: tuple[Tensor, int, int | None], output: tuple[Tensor, Tensor]
    ) -> None:
        ctx.save_for_backward(inputs[0], output[0])
        ctx.reference = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_variance: Tensor) -> tuple[Tensor, None, None]:
        x, mean = ctx.saved_tensors
        tasks, each = len(mean), len(x) // len(mean)
        reference = ctx.reference or each
        source = x if reference == each else x.unflatten(0, (tasks, each))[:, :reference].flatten(0, 1)
        count = source.numel() // mean.numel()
        slope = grad_variance * (2 / count)
        grad = affine(source, slope, torch.addcmul(grad_mean / count, mean, slope, value=-1))
        if reference < each:
            last = grad.movedim(1, -1).unflatten(0, (tasks, reference))
            grad = F.pad(last, (0, 0) * (x.dim() - 1) + (0, each - reference)).flatten(0, 1).movedim(-1, 1)
        return grad, None, None
