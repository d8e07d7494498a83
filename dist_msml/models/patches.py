"""A network's first block computed from image patches, which are much smaller than its feature map.

The map's statistics follow from the patches' covariance, so the norm folds into the filter, and the full
map is touched only to pool it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from msml_kernels.backends import no_autocast

CPU_PIECE = 800_000  # numbers of the full map made at once, so that they are pooled from the cache


def cut_patches(x: Tensor, tasks: int, kernel: int, stride: int) -> Tensor:
    """x [tasks * images, channels, ...] -> [tasks, k + 1, images, h, w]; a patch is k numbers and a one."""
    windows = F.pad(x, (kernel // 2,) * 4).unfold(2, kernel, stride).unfold(3, kernel, stride)
    windows = windows.unflatten(0, (tasks, -1)).permute(0, 5, 6, 2, 1, 3, 4)
    patches = x.new_ones(tasks, windows.shape[1:4].numel() + 1, *windows.shape[4:])
    patches[:, :-1].view(windows.shape).copy_(windows)
    return patches


def filtered_moments(patches: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and variance [tasks, channels] of the map that filters [..., channels, k] would make."""
    with no_autocast(patches.device):
        patches = patches[:, :-1].flatten(3).to(filters.dtype)
        mean = patches.mean((2, 3), keepdim=True)
        centred = (patches - mean).transpose(1, 2)
        # A filter that finds edges takes a small difference of large covariances.
        covariance = (centred @ centred.mT).double().sum(1) / patches.shape[2:].numel()
        exact = filters.double()
        variance = ((exact @ covariance) * exact).sum(-1).clamp_min(0)
        return (filters * mean.flatten(1)[:, None]).sum(-1), variance.to(filters.dtype)


def filter_and_pool(patches: Tensor, filters: Tensor) -> Tensor:
    """filters [tasks, channels, k + 1], the last a bias -> [tasks * images, channels, h / 2, w / 2]"""
    tasks, _, images, height, width = patches.shape
    channels = filters.shape[1]
    at_once = max(1, CPU_PIECE // (height * width * channels))
    pieces = [(patches, filters)]
    if patches.is_cpu and tasks * images > at_once:
        by_task = zip(patches.split(1), filters.split(1), strict=True)
        pieces = [(piece, own) for task, own in by_task for piece in task.split(at_once, 2)]
    maps = (torch.bmm(piece.flatten(2).mT, own.mT).view(-1, height, width, channels) for piece, own in pieces)
    pooled = [F.max_pool2d(full.movedim(-1, 1), 2) for full in maps]
    return torch.cat(pooled) if len(pooled) > 1 else pooled[0]
