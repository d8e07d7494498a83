"""The whole-network inner loop, p <- g p - A * grad(p): Meta-SGD with a weighted prior.

MAML is this method with a fixed step size. It is inductive unless `model.norm` is `batch`.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.data.tasks import Tasks
from dist_msml.methods.base import Adapted, manifold_distance, one_hot
from dist_msml.methods.inner_loop import InnerLoopMethod, InnerLoopSettings
from dist_msml.models.adaptable import Adaptable
from dist_msml.models.backbone import Backbone
from dist_msml.settings import Settings
from msml_kernels import polar, stiefel_project
from msml_kernels.backends import no_autocast


class Weights(NamedTuple):
    """All that adapts; also its gradient, and its step sizes."""

    backbone: Tensor  # [tasks, size]
    head: Tensor  # [tasks, d, ways]
    bias: Tensor  # [tasks, 1, ways]


class MetaSGDSettings(InnerLoopSettings):
    steps: PositiveInt = 1


class MetaSGD(InnerLoopMethod):
    settings_type = MetaSGDSettings
    independent_queries = True

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        method = self.settings
        self.network = Adaptable(backbone)
        if not self.network.sizes:
            raise UserError("method.name=metasgd needs a backbone with parameters to adapt; msml needs none")
        # Without a learned head the classes have no fixed places, so they share their step sizes.
        ways = self.fixed_ways or 1
        shapes = ((sum(self.network.sizes),), (backbone.features, ways), (1, ways))
        learned = method.learn_step_size
        self.step_sizes = nn.ParameterDict(
            (name, nn.Parameter(torch.full(shape if learned else (1,), method.step_size), learned))
            for name, shape in zip(Weights._fields, shapes, strict=True)
        )

    def forward(self, tasks: Tasks, stages: Sequence[int]) -> Tensor:
        return torch.cat([self.batched(group, stages) for group in self.network.groups(tasks)], dim=1)

    def batched(self, tasks: Tasks, stages: Sequence[int]) -> Tensor:
        """As `forward`, with all tasks in one batch on any device."""
        steps = enumerate(self.adapt(tasks, stages[-1]), start=1)
        return torch.stack([self._logits(weights, tasks) for step, weights in steps if step in stages])

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted:
        weights = self._adapted(Tasks(support, labels, ways))
        return lambda query: self._logits(weights, Tasks(torch.cat([support, query], 1), labels, ways))

    def adapt(self, tasks: Tasks, steps: int) -> Iterator[Weights]:
        """Each task's weights after 1, 2, ..., `steps` inner steps."""
        second_order = self.settings.second_order and torch.is_grad_enabled()
        backbone = self.network.flatten().expand(len(tasks), -1)
        # A head that starts from the class means passes a meta-gradient through them, in first order too.
        linked = second_order or (torch.is_grad_enabled() and tasks.ways != self.fixed_ways)
        point, features = self._support(backbone, tasks, linked)
        with no_autocast(backbone.device):
            head, bias = self._start(features, tasks.labels, tasks.ways)
        weights = Weights(backbone, head.expand(len(tasks), -1, -1), bias.expand(len(tasks), 1, -1))
        for step, factor in enumerate(self.settings.step_factors()[:steps]):
            if step:
                linked = second_order
                point, features = self._support(weights.backbone, tasks, linked)
            with no_autocast(backbone.device):
                with torch.set_grad_enabled(second_order):
                    gradient = _gradient(weights, point, features, tasks, linked)
                weights = self._descend(weights, gradient, self._step_sizes(tasks.ways, factor))
            yield weights

    def head_parameters(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """Off the manifold the head is a layer like any other, and Adam trains it."""
        return super().head_parameters() if self.settings.geometry == "stiefel" else ([], [])

    def images_held(self, support: int, query: int) -> int:
        method, backbone = self.settings, self.backbone
        rerun = 0 if backbone.task_independent or backbone.transductive else support
        # A second-order step keeps its backward pass as well as its forward pass.
        inner = 2 * support * method.steps if method.second_order else support
        copies = (2 * method.steps + 2) * 4 * sum(self.network.sizes) // backbone.activation_bytes
        return inner + len(self.stages) * (rerun + query) + copies

    def describe(self, device: torch.device, ways: int, support: int) -> str:
        method = self.settings
        if method.geometry == "stiefel":
            head = torch.zeros(self.backbone.features, ways, device=device)
            try:
                stiefel_project(head, head, backend=method.backend)
            except ValueError as error:
                raise UserError(f"method.backend={method.backend}: {error}") from None
        name = "Meta-SGD" if method.learn_step_size else "MAML"
        order = "second" if method.second_order else "first"
        by_vmap = ", tasks batched by vmap" * (device.type != "cpu" and not self.network.own_layers)
        return (
            f"{name} ({order} order, {method.steps} inner step(s), prior weight {method.prior_weight}, "
            f"{method.geometry} head){by_vmap}"
        )

    @torch.no_grad()
    def diagnostics(self, tasks: Tasks) -> dict[str, float]:
        adapted = self._adapted(tasks)
        start = self.network.flatten()
        metrics = {"adaptation": (adapted.backbone - start).norm(dim=-1).mean() / start.norm()}
        if self.settings.learn_step_size:
            sizes = self.step_sizes["backbone"]
            metrics["step_size"], metrics["step_size_spread"] = sizes.mean(), sizes.std()
            metrics["negative_step_sizes"] = (sizes < 0).float().mean()
            metrics["head_step_size"] = self.step_sizes["head"].mean()
        if self.prior_weight is not None:
            metrics["prior_weight"] = self.prior_weight
        numbers = {name: float(value) for name, value in metrics.items()}
        if self.settings.geometry == "stiefel":
            numbers["adapted_manifold_distance"] = manifold_distance(adapted.head)
            if self.fixed_ways:
                numbers["manifold_distance"] = manifold_distance(self.weight)
        return numbers

    def _adapted(self, tasks: Tasks) -> Weights:
        return deque(self.adapt(tasks, self.settings.steps), maxlen=1)[0]

    def _logits(self, weights: Weights, tasks: Tasks) -> Tensor:
        query = self.network.query(weights.backbone, tasks)
        with no_autocast(query.device):
            logits: Tensor = self.feature_transforms(query) @ weights.head + weights.bias
        return logits

    def _support(self, backbone: Tensor, tasks: Tasks, linked: bool) -> tuple[Tensor, Tensor]:
        """The point to take the gradient at, and the support features there, `linked` to the outer graph.

        The point is never a parameter, whose `.grad` and hooks belong to the engine.
        """
        point = backbone if linked and backbone.requires_grad else backbone.detach().requires_grad_()
        with torch.enable_grad():
            features = self.network.support(point, tasks)
            with no_autocast(features.device):
                return point, self.feature_transforms(features)

    def _step_sizes(self, ways: int, factor: float) -> Weights:
        sizes = [self.step_sizes[name] for name in Weights._fields]
        if ways != self.fixed_ways:
            sizes[1:] = [size.mean(-1, keepdim=True) for size in sizes[1:]]
        return Weights(*(size if factor == 1 else size * factor for size in sizes))

    def _descend(self, weights: Weights, gradient: Weights, sizes: Weights) -> Weights:
        method = self.settings
        moves = Weights(*(size * part for size, part in zip(sizes, gradient, strict=True)))
        if method.geometry == "stiefel":
            # Projected after scaling, the move is tangent to the manifold whatever the step sizes.
            moves = moves._replace(head=stiefel_project(weights.head, moves.head, backend=method.backend))
        new = Weights(*(self._prior(p, a) - move for p, a, move in zip(weights, sizes, moves, strict=True)))
        return new._replace(head=polar(new.head)) if method.retract else new

    def _prior(self, weight: Tensor, step_size: Tensor) -> Tensor:
        setting = self.settings.prior_weight
        if self.prior_weight is not None:
            return self.prior_weight * weight
        if isinstance(setting, str):
            return (1 - step_size) * weight
        return weight if setting == 1 else setting * weight


def _gradient(weights: Weights, point: Tensor, features: Tensor, tasks: Tasks, retain: bool) -> Weights:
    """Of each task's support loss. The head's part is written out, since it may start from `features`."""
    targets = one_hot(tasks.labels, tasks.ways, features.dtype)
    error = ((features @ weights.head + weights.bias).softmax(-1) - targets) / tasks.support_size
    (backbone,) = torch.autograd.grad(
        features, point, error @ weights.head.mT, retain_graph=retain, create_graph=torch.is_grad_enabled()
    )
    return Weights(backbone, features.mT @ error, error.sum(1, keepdim=True))
