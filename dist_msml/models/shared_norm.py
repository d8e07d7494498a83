"""Batch normalisation over a batch that several ranks share, on any device.

With it, pretraining computes the same thing on any number of ranks. PyTorch's own needs GPUs.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _SharedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        momentum: float,
        eps: float,
        sum_ranks: Callable[[Tensor], object],
    ) -> Tensor:
        # At momentum 0 the stored statistics stay as they are, and only keep the result in their type.
        mean, variance = (
            v.double() for v in torch.batch_norm_update_stats(x, running_mean, running_var, 0.0)
        )
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (x.numel() // x.shape[1])
        sum_ranks(sums)
        count, mean = sums[0], sums[1] / sums[0]
        variance = (sums[2] / count - mean**2).clamp_min(0)
        count, mean, variance = (v.to(weight.dtype) for v in (count, mean, variance))
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * count / (count - 1), momentum)
        ctx.save_for_backward(x, weight, mean, variance, count)
        ctx.eps, ctx.sum_ranks = eps, sum_ranks
        return F.batch_norm(x, mean, variance, weight, bias, training=False, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance, count = ctx.saved_tensors
        inverse = (variance + ctx.eps).rsqrt()
        _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, variance, mean, inverse, False, ctx.eps, [False, True, True]
        )
        sums = torch.stack([grad_weight, grad_bias])
        ctx.sum_ranks(sums)
        scale = weight * inverse
        sums *= scale / count
        slope = sums[0] * inverse
        shape = (-1,) + (1,) * (x.dim() - 2)
        # Rounded once: what flows through the statistics is small, and would vanish in a bf16 sum.
        through_statistics = torch.addcmul(
            (slope * mean - sums[1]).view(shape), x, slope.view(shape), value=-1
        )
        grad_x = through_statistics.addcmul_(grad, scale.view(shape)).to(x.dtype)
        return grad_x, None, None, grad_weight, grad_bias, None, None, None


shared_batch_norm: Callable[..., Tensor] = _SharedBatchNorm.apply
