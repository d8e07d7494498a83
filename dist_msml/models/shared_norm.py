"""Batch normalisation with statistics that several ranks share, on any device.

With it, a batch or a task that is spread over ranks computes what it would on one. PyTorch's own needs GPUs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Span(NamedTuple):
    """Neighbouring images that take the statistics of `group`, and have a part in them if `measured`."""

    images: int
    group: int = 0
    measured: bool = True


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
        spans: Sequence[Span],
        groups: int,
    ) -> Tensor:
        sums = x.new_zeros(3, groups, x.shape[1], dtype=torch.float64)
        for span, piece in _pieces(spans, x):
            if span.measured:
                # At momentum 0 the running statistics stay as they are, and only give the result their type.
                mean, variance = (
                    v.double() for v in torch.batch_norm_update_stats(piece, running_mean, running_var, 0.0)
                )
                moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
                sums[:, span.group].add_(moments, alpha=piece.numel() // x.shape[1])
        sum_ranks(sums)
        count, mean = sums[0], sums[1] / sums[0]
        variance = (sums[2] / count - mean**2).clamp_min(0)
        count, mean, variance = (v.to(weight.dtype) for v in (count, mean, variance))
        if momentum:
            running_mean.lerp_(mean.mean(0), momentum)
            running_var.lerp_((variance * count / (count - 1)).mean(0), momentum)
        ctx.save_for_backward(x, weight, mean, variance, count)
        ctx.eps, ctx.sum_ranks, ctx.spans = eps, sum_ranks, spans
        return _joined(
            [
                F.batch_norm(piece, mean[span.group], variance[span.group], weight, bias, eps=eps)
                for span, piece in _pieces(spans, x)
            ]
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance, count = ctx.saved_tensors
        inverse = (variance + ctx.eps).rsqrt()
        sums = mean.new_zeros(2, *mean.shape)
        for (_, group, _), piece, along in _pieces(ctx.spans, x, grad):
            statistics = mean[group], variance[group], mean[group], inverse[group]
            found = torch.ops.aten.native_batch_norm_backward(
                along, piece, weight, *statistics, False, ctx.eps, [False, True, True]
            )
            sums[:, group] += torch.stack(found[1:])
        grad_weight, grad_bias = sums.sum(1)
        ctx.sum_ranks(sums)
        scale = weight * inverse
        sums *= scale / count
        slope = sums[0] * inverse
        shape = (len(mean), -1) + (1,) * (x.dim() - 2)
        scale, slope, offset = (v.view(shape) for v in (scale, slope, slope * mean - sums[1]))
        grad_x = torch.empty_like(x)
        for (_, group, measured), piece, along, out in _pieces(ctx.spans, x, grad, grad_x):
            # Rounded once: what flows through the statistics is small, and would vanish in a bf16 sum.
            if measured:
                torch.addcmul(
                    torch.addcmul(offset[group], piece, slope[group], value=-1), along, scale[group], out=out
                )
            else:
                torch.mul(along, scale[group], out=out)
        return grad_x, None, None, grad_weight, grad_bias, None, None, None, None, None


def shared_batch_norm(x: Tensor, *state: Any, spans: Sequence[Span] = (), groups: int = 1) -> Tensor:
    """`state` is the running mean and variance, weight, bias, momentum, eps, and what sums over the ranks.

    Without `spans`, all the images of all the ranks are one group.
    """
    result: Tensor = _SharedBatchNorm.apply(x, *state, spans or [Span(len(x))], groups)
    return result


def _pieces(spans: Sequence[Span], *tensors: Tensor) -> list[tuple[Any, ...]]:
    """Each span with its rows of the tensors, which may have several rows for an image."""
    each = len(tensors[0]) // sum(span.images for span in spans)
    return list(zip(spans, *(x.split([each * span.images for span in spans]) for x in tensors), strict=True))


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
