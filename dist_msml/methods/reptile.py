"""Reptile: fine-tunes the whole network on a task, and moves the start toward the result. Inductive.

Nichol et al., "On First-Order Meta-Learning Algorithms", 2018. `model.norm=batch` makes it transductive.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Literal, NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer

from dist_msml.core.errors import UserError
from dist_msml.data.tasks import Tasks
from dist_msml.methods.base import Adapted, Losses, Method, fastest_update, query_losses
from dist_msml.methods.head_start import HeadStart
from dist_msml.models.adaptable import Adaptable
from dist_msml.models.backbone import Backbone
from dist_msml.settings import MethodSettings, Settings, TrainSettings
from msml_kernels.backends import no_autocast

#: The inner Adam has no momentum. Its epsilon keeps gradients that are rounding noise from becoming steps.
BETA2, EPSILON = 0.999, 1e-5


class ReptileSettings(MethodSettings):
    steps: PositiveInt = 50
    """The fine-tuning steps when scoring."""
    step_size: PositiveFloat = 1e-3
    """The inner learning rate."""
    inner_optimizer: Literal["adam", "sgd"] = "adam"
    """`adam` has no momentum."""
    train_steps: PositiveInt = 8
    """The inner steps in training."""
    train_batch: PositiveInt = 10
    """The images in each of those, from a task's support and queries alike."""
    outer_step_size: PositiveFloat = 1.0
    """The outer learning rate, which follows `train.schedule`. It replaces `train.lr`, `train.optimizer` and
    `train.weight_decay`."""


class Step(NamedTuple):
    #: [tasks, size] after the step: the backbone's weights, then the head's, then its bias.
    weights: Tensor
    #: Those of the step's images, before it.
    losses: Losses


class Reptile(Method):
    settings_type = ReptileSettings
    independent_queries = True
    learning_rate_key = "method.outer_step_size"
    training_keys = ("train_steps", "train_batch", "outer_step_size")
    search_space = {"step_size": (3e-4, 1e-3, 3e-3), "steps": (10, 20, 50)}  # noqa: RUF012

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self.network = Adaptable(backbone)
        if not self.network.sizes:
            raise UserError("method.name=reptile needs a backbone with parameters to adapt")
        self.stages, self.fixed_ways = {self.settings.steps: 1.0}, settings.episode.ways
        self.head = HeadStart(backbone.features, settings.episode.ways)

    def forward(self, tasks: Tasks, stages: Sequence[int]) -> Tensor:
        return torch.cat([self.batched(group, stages) for group in self.network.groups(tasks)], 1)

    def batched(self, tasks: Tasks, stages: Sequence[int]) -> Tensor:
        """As `forward`, with all tasks in one batch on any device."""
        steps = enumerate(self._descend(repeat(tasks, stages[-1])), start=1)
        return torch.stack([self._query(step.weights, tasks) for count, step in steps if count in stages])

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted:
        weights = self._last(repeat(Tasks(support, labels, ways), self.settings.steps)).weights
        return lambda query: self._query(weights, Tasks(torch.cat([support, query], 1), labels, ways))

    def losses(self, tasks: Tasks, answers: Tensor) -> Losses:
        """The value is the last mini-batch's loss. The gradient is the start less the fine-tuned weights.

        Engines average gradients over tasks and ranks, so plain descent on this is Reptile's update.
        """
        whole = Tasks(tasks.images, torch.cat([tasks.labels, answers], 1), tasks.ways, tasks.keys)
        ends = [self._last(self._mini_batches(group)) for group in self.network.groups(whole)]
        start = self._start(tasks.ways)
        pull = (start * (start.detach() - torch.cat([end.weights for end in ends]))).sum(1)
        value = torch.cat([end.losses.by_stage for end in ends], 1)
        return Losses(value + (pull - pull.detach()), torch.cat([end.losses.accuracy for end in ends]))

    def build_optimizers(self, train: TrainSettings) -> tuple[Optimizer | None, Optimizer | None]:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.SGD(
            trained, self.settings.outer_step_size, **fastest_update(trained[0].device)
        ), None

    def images_held(self, support: int, query: int) -> int:
        copies = 6 * 4 * sum(self.network.sizes) // self.backbone.activation_bytes
        return max(support + query, self.settings.train_batch) + copies

    def describe(self, device: torch.device, ways: int, support: int) -> str:
        return f"Reptile (outer learning rate: method.outer_step_size={self.settings.outer_step_size:g})"

    def cures_for_divergence(self) -> list[str]:
        return ["a lower method.step_size"]

    def _mini_batches(self, tasks: Tasks) -> Iterator[Tasks]:
        """They go round all the images, in an order that the images' own keys draw."""
        count, device = tasks.support_size, tasks.labels.device
        size, each = min(self.settings.train_batch, count), torch.arange(len(tasks), device=device)[:, None]
        order = torch.arange(count, device=device)[None] if tasks.keys is None else tasks.keys.argsort(1)
        for step in range(self.settings.train_steps):
            chosen = each, order.roll(-step * size, 1)[:, :size]
            keys = None if tasks.keys is None else tasks.keys[chosen] + step
            yield Tasks(
                tasks.images.movedim(2, -1)[chosen].movedim(-1, 2), tasks.labels[chosen], tasks.ways, keys
            )

    def _descend(self, batches: Iterable[Tasks]) -> Iterator[Step]:
        """One step on the support images of each of `batches`. No graph links a step to the one before."""
        weights: Tensor | None = None
        for count, tasks in enumerate(batches, start=1):
            if weights is None:
                weights = self._start(tasks.ways).detach().repeat(len(tasks), 1)
                squares = torch.zeros_like(weights)
            with torch.enable_grad():
                point = weights.detach().requires_grad_()
                logits = self._logits(self.network.support, point, tasks)
                losses = query_losses(logits[None], tasks.labels)
                (gradient,) = torch.autograd.grad(losses.by_stage.sum(), point)
            if self.settings.inner_optimizer == "adam":
                squares.lerp_(gradient.square(), 1 - BETA2)
                gradient /= (squares / (1 - BETA2**count)).sqrt_().add_(EPSILON)
            weights = weights.add(gradient, alpha=-self.settings.step_size)
            yield Step(weights, losses._replace(by_stage=losses.by_stage.detach()))

    def _last(self, batches: Iterable[Tasks]) -> Step:
        return deque(self._descend(batches), maxlen=1)[0]

    def _start(self, ways: int) -> Tensor:
        return torch.cat([self.network.flatten(), *(part.flatten() for part in self.head(ways))])

    def _query(self, weights: Tensor, tasks: Tasks) -> Tensor:
        return self._logits(self.network.query, weights, tasks)

    def _logits(self, embed: Callable[[Tensor, Tasks], Tensor], weights: Tensor, tasks: Tasks) -> Tensor:
        d, ways = self.backbone.features, tasks.ways
        backbone, head, bias = weights.split([sum(self.network.sizes), d * ways, ways], 1)
        features = embed(backbone, tasks)
        with no_autocast(features.device):
            return torch.baddbmm(bias[:, None], features, head.unflatten(1, (d, ways)))
