"""Each task's mean and variance of a feature map, and the affine map that normalises it."""

import torch
from torch import Tensor


def moments(x: Tensor, tasks: int, reference: int | None) -> tuple[Tensor, Tensor]:
    """x [images, channels, ...] -> mean, variance [tasks, channels] of a task's first `reference` images."""
    source = x.movedim(1, -1).unflatten(0, (tasks, -1))[:, :reference].flatten(1, -2)
    source = source.to(torch.promote_types(x.dtype, torch.float32))
    if not x.is_cpu:
        variance, mean = torch.var_mean(source, 1, correction=0)
        return mean, variance
    mean = source.mean(1)  # on a CPU var_mean is ten times slower than two passes
    return mean, (source - mean[:, None]).square().mean(1)


def affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x [images, channels, ...] times scale plus shift, both [tasks, channels], in x's type."""
    tasks, shape = len(scale), (x.shape[1],) + (1,) * (x.dim() - 2)
    if tasks == 1:
        return (x * scale.view(shape)).add_(shift.view(shape)).to(x.dtype)
    result = torch.addcmul(
        shift.view(tasks, 1, *shape), x.unflatten(0, (tasks, -1)), scale.view(tasks, 1, *shape)
    )
    return result.to(x.dtype).flatten(0, 1)
