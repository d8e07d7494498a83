"""Each task's mean and variance of a feature map, and the affine map that normalises it."""

from typing import Any

import torch
from torch import Tensor

from msml_kernels.backends import no_autocast


def moments(x: Tensor, tasks: int, reference: int | None) -> tuple[Tensor, Tensor]:
    """x [images, channels, ...] -> mean, variance [tasks, channels] of a task's first `reference` images."""
    grouped = x.movedim(1, -1).reshape(tasks, len(x) // tasks, -1, x.shape[1])
    source = grouped if reference is None else grouped[:, :reference]
    mean, variance = _Moments.apply(source.flatten(1, 2))
    return mean, variance


def filtered_moments(patches: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    """The same for what filters [..., channels, k] would make of patches [tasks, k, images, h, w]."""
    with no_autocast(patches.device):
        patches = patches.flatten(3).to(filters.dtype)
        mean = patches.mean((2, 3), keepdim=True)
        centred = (patches - mean).transpose(1, 2)
        # A filter that finds edges takes a small difference of large covariances.
        covariance = (centred @ centred.mT).double().sum(1) / patches.shape[2:].numel()
        exact = filters.double()
        variance = ((exact @ covariance) * exact).sum(-1).clamp_min(0)
        return (filters * mean.flatten(1)[:, None]).sum(-1), variance.to(filters.dtype)


def affine(x: Tensor, scale: Tensor | None, shift: Tensor) -> Tensor:
    """x [images, channels, ...] times scale plus shift, both [tasks, channels], in x's type."""
    last = x.movedim(1, -1)
    grouped = last.reshape(len(shift), -1, x.shape[1])
    result = (
        grouped + shift[:, None] if scale is None else torch.addcmul(shift[:, None], grouped, scale[:, None])
    )
    return result.to(x.dtype).view(last.shape).movedim(-1, 1)


class _Moments(torch.autograd.Function):
    """Of x [tasks, values, channels], in float32 or better. It keeps only x, and its gradient is one pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if not x.is_cpu:
            variance, mean = torch.var_mean(x, 1, correction=0)
            return mean, variance
        mean = x.mean(1)  # on a CPU var_mean is ten times slower than two passes
        return mean, (x - mean[:, None]).pow_(2).mean(1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(inputs[0], output[0])

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_variance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        slope = grad_variance * (2 / x.shape[1])
        offset = grad_mean / x.shape[1] - mean * slope
        return torch.addcmul(offset[:, None], x, slope[:, None]).to(x.dtype)
