"""Layers that know which images belong to which task.

Their weights may be replaced by ones with a leading task dimension, as the whole-network inner loop does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_msml.models import winograd
from dist_msml.models.convolution import conv2d
from dist_msml.models.ghost_norm import ghost_batch_norm
from dist_msml.models.moments import affine, moments
from dist_msml.models.patches import cut_patches, filter_and_pool, filtered_moments
from dist_msml.models.shared_norm import Span, shared_batch_norm

MASKS = 1 << 20  # distinct dropout masks for a layer


@dataclass(frozen=True)
class Pass:
    """How one run of a backbone treats its images, which lie task after task.

    statistics  `running`: the running statistics. `task`: each task's own. `batch`: those of all the images,
                which also move the running statistics by `momentum`, as in pretraining.
    reference   for `task`, how many of a task's first images give its statistics; None for all
    keys        [images], picking each image's dropout masks; None turns dropout off
    sum_ranks   for `batch`, sums a tensor in place over the ranks that share the batch
    spans       for `batch` with `sum_ranks`, cuts the images into `tasks` groups with statistics of their own
    recompute   whether activation checkpointing may run layers again: not with each task's own weights
    groups      for `batch`, the sizes of groups of images that each have their own statistics instead
    """

    statistics: Literal["running", "task", "batch"] = "running"
    tasks: int = 1
    reference: int | None = None
    keys: Tensor | None = None
    momentum: float = 0.1
    sum_ranks: Callable[[Tensor], object] | None = None
    recompute: bool = True
    groups: tuple[int, ...] = ()
    spans: Sequence[Span] = ()


class Scope:
    """The Pass in force. A backbone and its layers share one, so that any `forward(images)` will do."""

    def __init__(self) -> None:
        self.current = Pass()
        #: How many images the network is running on.
        self.images = 0


class TaskNorm(nn.Module):
    """Batch normalisation whose statistics come from where the Pass says."""

    running_mean: Tensor
    running_var: Tensor
    scope: Scope

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        now = self.scope.current
        if now.groups:
            return ghost_batch_norm(self, x, now.groups, counted=now.momentum > 0)
        if now.statistics == "task" and now.tasks == 1 and now.reference is None:
            return F.batch_norm(
                x, None, None, self.weight.flatten(), self.bias.flatten(), training=True, eps=self.eps
            )
        if now.statistics == "task":
            return affine(x, *self.scale_and_shift(*moments(x, now.tasks, now.reference)))
        if self.weight.dim() == 2:
            return affine(x, *self.scale_and_shift(self.running_mean, self.running_var))
        state = (self.running_mean, self.running_var, self.weight, self.bias)
        if now.sum_ranks:
            return shared_batch_norm(
                x, *state, now.momentum, self.eps, now.sum_ranks, spans=now.spans, groups=now.tasks
            )
        return F.batch_norm(x, *state, now.statistics == "batch", now.momentum, self.eps)

    def scale_and_shift(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The layer under these statistics, as an affine map. Each is [channels] or [tasks, channels]."""
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale, torch.addcmul(self.bias, mean, scale, value=-1)


class TaskLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dim() == 2:
            return super().forward(x)
        by_task = x.unflatten(0, (len(self.weight), -1))
        return torch.baddbmm(self.bias[:, None], by_task, self.weight.mT).flatten(0, 1)


class TaskDropout(nn.Module):
    """Dropout whose mask for an image depends on that image's key alone, on any device and in any batch.

    A mask is a stretch of one long, fixed random sequence, starting at a place that the key picks.
    Stretches that start at different places are uncorrelated, and a batch's masks are one gather.
    """

    scope: Scope
    seed: int

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.sequence = torch.empty(0, dtype=torch.bool)

    def forward(self, x: Tensor) -> Tensor:
        keys = self.scope.current.keys
        if keys is None or not self.rate:
            return x
        last = x.movedim(1, -1)
        length = last[0].numel()
        places = (keys * (2 * self.seed + 1) + (keys >> 20)) % MASKS
        keep = self._sequence(MASKS + length, x.device).unfold(0, length, 1)[places]
        return x * keep.view(last.shape).movedim(-1, 1) * (1 / (1 - self.rate))

    def _sequence(self, length: int, device: torch.device) -> Tensor:
        if len(self.sequence) < length or self.sequence.device != device:
            # NumPy's draws, unlike torch's, are allowed inside `vmap`.
            draws = np.random.default_rng(self.seed).random(length, dtype=np.float32)
            self.sequence = torch.from_numpy(draws >= self.rate).to(device)
        return self.sequence


class ConvNorm(nn.Module):
    """A convolution with a bias, then normalisation."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.stride, self.padding = stride, kernel // 2
        self.weight = nn.Parameter(torch.empty(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.norm = TaskNorm(outputs)
        nn.init.kaiming_uniform_(self.weight, a=5**0.5)

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        if norm.scope.current.statistics != "running":
            # Subtracting the mean cancels the bias. Left in, its gradient would be rounding noise,
            # which Adam blows up into steps that differ with the number of ranks.
            return norm(self._convolve(x, self.weight, None))
        if torch.is_grad_enabled() and norm.weight.requires_grad and not self.weight.requires_grad:
            # Folding would make the scale's gradient cost as much as the frozen filter's.
            return norm(self._convolve(x, self.weight, self.bias))
        scale, shift = norm.scale_and_shift(norm.running_mean - self.bias, norm.running_var)
        return self._convolve(x, self.weight * scale[..., None, None, None], shift)

    def pooled(self, x: Tensor) -> Tensor:
        """The 2x2 max-pool of `forward`. Under a task's statistics, a first block skips the full map."""
        norm, now = self.norm, self.norm.scope.current
        if now.statistics == "task" and self.weight.shape[-3:].numel() < self.weight.shape[-4]:
            return self._pooled_from_patches(x, now)
        if now.groups:
            x = self._convolve(x, self.weight, None)
            return ghost_batch_norm(norm, x, now.groups, now.momentum > 0, lambda x: F.max_pool2d(x, 2))
        return F.max_pool2d(self(x), 2)

    def _pooled_from_patches(self, x: Tensor, now: Pass) -> Tensor:
        patches = cut_patches(x, now.tasks, self.weight.shape[-1], self.stride)
        filters = self.weight.movedim(-3, -1).flatten(-3)
        scale, shift = self.norm.scale_and_shift(*filtered_moments(patches[:, :, : now.reference], filters))
        return filter_and_pool(patches, torch.cat([filters * scale[..., None], shift[..., None]], -1))

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.dim() == 5:
            return conv2d(x, weight, bias, self.stride, self.padding)
        if self.stride == 1 and winograd.suits(x, weight, fewest_channels=64):
            # Small tiles keep the rounding near that of summing in another order, as other ranks would.
            result = winograd.convolve(x, weight, largest_tile=5)
            return result if bias is None else result + bias[:, None, None]
        return F.conv2d(x, weight, bias, self.stride, self.padding)
