"""Normalisation and dropout that know which images belong to which task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_msml.models.shared_norm import shared_batch_norm

MASKS = 1 << 20  # distinct dropout masks for a layer


@dataclass(frozen=True)
class Pass:
    """How one run of a backbone treats its images, which lie task after task.

    statistics  `running`: the stored ones. `task`: each task's own. `batch`: those of all the images,
                which also move the stored ones by `momentum`, as in pretraining.
    reference   for `task`, how many of a task's first images give its statistics; None for all
    keys        [images], picking each image's dropout masks; None turns dropout off
    sum_ranks   for `batch`, sums a tensor in place over the ranks that share the batch
    """

    statistics: Literal["running", "task", "batch"] = "running"
    tasks: int = 1
    reference: int | None = None
    keys: Tensor | None = None
    momentum: float = 0.1
    sum_ranks: Callable[[Tensor], object] | None = None


class Scope:
    """The Pass in force. A backbone and its layers share one, so that any `forward(images)` will do."""

    def __init__(self) -> None:
        self.current = Pass()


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
        if now.statistics == "task":
            return self._by_task(x, now.tasks, now.reference)
        state = (self.running_mean, self.running_var, self.weight, self.bias)
        if now.sum_ranks:
            return shared_batch_norm(x, *state, now.momentum, self.eps, now.sum_ranks)
        return F.batch_norm(x, *state, now.statistics == "batch", now.momentum, self.eps)

    def _by_task(self, x: Tensor, tasks: int, reference: int | None) -> Tensor:
        if tasks == 1 and reference is None:
            return F.batch_norm(x, None, None, self.weight, self.bias, training=True, eps=self.eps)
        last = x.movedim(1, -1)
        grouped = last.reshape(tasks, len(x) // tasks, -1, x.shape[1]).to(self.weight.dtype)
        source = grouped[:, :reference]
        mean = source.mean((1, 2), keepdim=True)
        variance = (source - mean).square().mean((1, 2), keepdim=True)
        scale = self.weight * (variance + self.eps).rsqrt()
        result = torch.addcmul(self.bias - mean * scale, grouped, scale)
        return result.to(x.dtype).reshape(last.shape).movedim(-1, 1)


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
        if len(self.sequence) != length or self.sequence.device != device:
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
            return norm(F.conv2d(x, self.weight, None, self.stride, self.padding))
        if torch.is_grad_enabled() and norm.weight.requires_grad and not self.weight.requires_grad:
            # Folding would make the scale's gradient cost as much as the frozen filter's.
            return norm(F.conv2d(x, self.weight, self.bias, self.stride, self.padding))
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = torch.addcmul(norm.bias, self.bias - norm.running_mean, scale)
        return F.conv2d(x, self.weight * scale.view(-1, 1, 1, 1), bias, self.stride, self.padding)
