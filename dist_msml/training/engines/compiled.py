"""One process that compiles its backbone and replays its steps, once each has agreed with a plain step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_msml.core.world import World
from dist_msml.models.backbone import Backbone
from dist_msml.models.layers import Pass
from dist_msml.models.measuring import blank_image
from dist_msml.training.engines.base import DataParallel, MicroBatch, Update
from dist_msml.training.engines.cuda_graph import Step, StepGraph


class Trial(NamedTuple):
    """What a step did, or how far each may lie from the plain step's, as a share of its size."""

    loss: Any
    gradient: Any
    change_of_statistics: Any
    #: Only its length, since Adam turns a gradient that is rounding noise into a whole step.
    length_of_the_update: Any


# Fusing rounds otherwise, which tips some ReLUs. A replay differs only in the order of atomic sums.
FUSED = {"fp32": Trial(1e-3, 0.05, 0.05, 0.05), "bf16": Trial(0.03, 0.5, 0.5, 0.2)}
REPLAYED = Trial(1e-3, 0.05, 0.05, 0.05)


class Compiled(DataParallel):
    """A phase's first step is plain, as it makes the optimizers' state. So a resume changes no step."""

    def __init__(
        self, update: Update, world: World, fuse: Backbone | None, graph: bool, resumed: bool
    ) -> None:
        super().__init__(update, world)
        self.fuse, self.graph, self.started = fuse, graph, resumed
        self.factor = torch.ones((), device=world.device)
        self.chosen: Step | None = None

    def scale_learning_rates(self, factor: float) -> float:
        self.factor.fill_(factor)
        return super().scale_learning_rates(factor)

    def step(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        micro_batches = list(micro_batches)
        if self.started and not self.chosen:
            self.chosen = self._choose(micro_batches)
        self.started = True
        return (self.chosen or super().step)(micro_batches)

    def close(self) -> None:
        self.chosen = None  # a graph holds a step's memory

    def _choose(self, micro_batches: Sequence[MicroBatch]) -> Step:
        step: Step = super().step
        expected = self._trial(step, micro_batches)
        if self.fuse:
            self.world.say("Compiling the backbone, which takes a minute or two.")
            try:
                fuse_backbone(self.fuse)
                expected = _agreed(self._trial(step, micro_batches), expected, FUSED[self.world.precision])
            except Exception as error:
                self.fuse.fused = None
                self._say_why("The backbone is not compiled", error)
        if self.graph:
            try:
                with self._undone():
                    graph = StepGraph(self._recordable_step, micro_batches)
                _agreed(self._trial(graph, micro_batches), expected, REPLAYED)
                step = graph
            except Exception as error:
                self._say_why("Steps run without a CUDA graph", error)
        return step

    def _say_why(self, outcome: str, error: Exception) -> None:
        self.world.say(f"{outcome}: {' '.join(str(error).strip().splitlines()[:2])}")

    def _recordable_step(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        before = [dict(group) for group in groups]
        self._set_learning_rates(self.factor)
        for group in groups:
            if "capturable" in group:
                group["capturable"] = True
        try:
            return super().step(micro_batches)
        finally:
            for group, values in zip(groups, before, strict=True):
                group.update(values)

    def _trial(self, step: Step, micro_batches: Sequence[MicroBatch]) -> Trial:
        def joined(tensors: Iterable[Tensor]) -> Tensor:
            return torch.cat([self.factor[None], *(tensor.detach().flatten().float() for tensor in tensors)])

        model = self.update.model
        with self._undone():
            statistics, weights = joined(model.buffers()), joined(model.parameters())
            loss, gradient = step(micro_batches)[0], self.message.buffer[: -self.update.metrics].clone()
            update = joined(model.parameters()) - weights
            return Trial(loss, gradient, joined(model.buffers()) - statistics, update.norm())

    @contextmanager
    def _undone(self) -> Iterator[None]:
        model, states = self.update.model, [s for o in self.optimizers for s in o.state.values()]
        tensors = [*model.parameters(), *model.buffers(), *(v for state in states for v in state.values())]
        saved = [(tensor.data, tensor.detach().clone()) for tensor in tensors if isinstance(tensor, Tensor)]
        try:
            yield
        finally:
            for tensor, value in saved:
                tensor.copy_(value)


@torch.no_grad()
def fuse_backbone(backbone: Backbone, compiler: Any = "inductor") -> None:
    if backbone.has_dropout:  # it makes its masks on first use, which would break the graph
        image = blank_image(backbone, backbone.image_shape)
        backbone(image, Pass(keys=image.new_zeros(1, dtype=torch.long)))
    backbone.fused = torch.compile(backbone.net.__call__, backend=compiler, dynamic=False)


def _agreed(found: Trial, expected: Trial, limits: Trial) -> Trial:
    for name, value, plain, limit in zip(Trial._fields, found, expected, limits, strict=True):
        if not (error := (value - plain).norm()) <= limit * plain.norm():
            what = name.replace("_", " ")
            raise RuntimeError(f"the {what} differs from the plain step's by {error / plain.norm():.1%}")
    return found
