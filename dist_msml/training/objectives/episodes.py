"""Meta-training: each step adapts to some tasks, and lowers the weighted loss of their queries."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from dist_msml.core.streams import Stream, uniforms
from dist_msml.core.world import World
from dist_msml.data.augment import DRAWS, PLAIN, rotate
from dist_msml.data.episodes import Draw, Episodes
from dist_msml.data.pool import Pool, to_device
from dist_msml.data.tasks import Tasks
from dist_msml.data.training_episodes import TrainingEpisodes
from dist_msml.evaluation.runner import TaskRunner
from dist_msml.evaluation.sharing import Deal
from dist_msml.methods import Losses, Method
from dist_msml.models.trainable import choose_trainable, normalised_filters
from dist_msml.settings import DataSettings, EpisodeSettings, TrainSettings
from dist_msml.training.dealt_tasks import DealtTasks
from dist_msml.training.division import divide
from dist_msml.training.engines.base import MicroBatch, PureMicroBatch, Update
from dist_msml.training.muon import Muon
from dist_msml.training.phase import Phase, scheduled


class Piece(NamedTuple):
    """Some tasks of a step, and the pool rows that this rank needs for them."""

    tasks: range
    draw: Draw
    #: How their images are shared. Without it, they are this rank's alone.
    deal: Deal | None
    rows: np.ndarray


def training_runner(method: Method, settings: TrainSettings, data: DataSettings, world: World) -> TaskRunner:
    noisy = settings.augment != PLAIN or method.backbone.has_dropout
    return TaskRunner(method, data, world, settings.augment, noisy or settings.backbone != "none")


class MetaTraining(Phase):
    """Step k takes tasks k B to (k + 1) B - 1, whatever the number of ranks that share them."""

    def __init__(
        self,
        method: Method,
        pool: Pool,
        settings: TrainSettings,
        shape: EpisodeSettings,
        data: DataSettings,
        seed: int,
        world: World,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.method, self.pool, self.settings, self.seed = method, pool, settings, seed
        self.world, self.check_stop = world, check_stop
        self.steps, self.tasks, self.ways = settings.steps, settings.tasks_per_step, shape.ways
        self.consumes = ("tasks", self.tasks)
        self.cures = [f"a lower {method.learning_rate_key}", *method.cures_for_divergence()]
        self.episodes = TrainingEpisodes(
            pool.counts, pool.families, shape, seed, settings, method.trains_unevenly
        )
        self.stage_weights = torch.tensor(list(method.stages.values()), device=world.device)
        choose_trainable(method.backbone, settings.backbone)
        self.runner = training_runner(method, settings, data, world)
        self.division = divide(self.runner, settings, shape)
        if micro_batch := self.division.micro_batch:  # the diagnostics take their task in one batch
            shape = EpisodeSettings(
                ways=shape.ways, shots=min(shape.shots, max(1, micro_batch // shape.ways)), queries=1
            )
        self.sample = Episodes(pool.counts, shape, seed, Stream.TRAIN)
        self.update = Update(method, *self._optimizers(), 2 + len(method.stages))
        if self.runner.head is not None and not self.runner.on_features:
            self.fusable, self.images = method.backbone, self.tasks * self.episodes.images

    def _optimizers(self) -> tuple[Optimizer | None, Optimizer | None]:
        """The method's own. With `train.muon_lr`, Muon takes the filters from the default optimizer."""
        method, muon_lr = self.method, self.settings.muon_lr
        plain, whole = method.build_optimizers(self.settings)
        filters = [weight for weight in normalised_filters(method.backbone) if weight.requires_grad]
        if whole or not (
            muon_lr and filters and plain and type(method).build_optimizers is Method.build_optimizers
        ):
            return plain, whole
        for group in plain.param_groups:
            group["params"] = [p for p in group["params"] if p not in set(filters)]
        return plain, Muon(filters, muon_lr, self.world, keep_scale=True)

    def learning_rate_factor(self, step: int) -> float:
        return scheduled(self.settings, step, self.steps)

    def name_metrics(self, metrics: list[float]) -> dict[str, float]:
        loss, accuracy, *stages = metrics
        row = {"loss": loss, "accuracy": 100 * accuracy}
        row |= {f"loss_after_{step}": value for step, value in zip(self.method.stages, stages, strict=True)}
        draw = self.sample.draw([0])
        (images,) = self.pool.stream([draw.rows], once=True)
        with torch.no_grad():
            labels = to_device(draw.labels[:, : self.sample.support].copy(), self.world.device)
            sample = Tasks(self.runner.transform(images), labels, self.ways)
            return row | self.method.diagnostics(sample)

    def batches(self, start: int) -> Iterator[Iterable[MicroBatch]]:
        if start == self.steps:
            return
        every = range(self.steps * self.tasks)
        wanted = (self._draw(every[at : at + 256]).rows for at in every[::256])
        source = self.runner.source(self.pool, wanted, self.check_stop)
        ahead, steps = tee(map(self.pieces, range(start, self.steps)))
        rows = (np.concatenate([np.empty(0, int), *(piece.rows for piece in pieces)]) for pieces in ahead)
        for inputs, pieces in zip(source.stream(rows), steps, strict=True):
            shares = zip(inputs.split([len(piece.rows) for piece in pieces]), pieces, strict=True)
            yield [batch for own, piece in shares for batch in self._micro_batches(own, piece)]

    def pieces(self, step: int) -> list[Piece]:
        """What this rank works on in a step, one piece after another."""
        tasks, size = range(step * self.tasks, (step + 1) * self.tasks), self.division.tasks
        tasks = tasks if self.division.by_images else self.world.share(tasks)
        pieces = []
        for some in (tasks[at : at + size] for at in range(0, len(tasks), size)):
            draw, deal = self._draw(some), None
            if self.division.by_images:
                deal = Deal(len(some), self.episodes.support, self.episodes.images, self.world)
            pieces.append(Piece(some, draw, deal, deal.own(draw.rows) if deal else draw.rows.ravel()))
        return pieces

    def _draw(self, tasks: range) -> Draw:
        """Features cannot be rotated, so their rows name the rotation: see `FeatureBank`."""
        fixed = self.settings.fixed_tasks
        draw = self.episodes.draw([task % fixed for task in tasks] if fixed else tasks)
        if self.settings.turn_classes and self.runner.on_features:
            return draw._replace(
                rows=draw.rows + len(self.pool) * self.episodes.rotations(tasks, draw.labels)
            )
        return draw

    def _micro_batches(self, inputs: Tensor, piece: Piece) -> list[MicroBatch]:
        inputs, noise = self.augmented(inputs, piece)
        if piece.deal is None:
            return [PureMicroBatch(self._whole_tasks, inputs, noise, *self._labels(piece.draw.labels))]
        heads = partial(self._heads, piece, piece.deal.heads)
        return DealtTasks(
            self.runner, piece.deal, self.division, inputs, noise, heads, self.update.metrics
        ).micro_batches()

    def augmented(self, inputs: Tensor, piece: Piece) -> tuple[Tensor, Tensor]:
        """This rank's inputs [images, ...] with their classes rotated, and their noise [images, DRAWS]."""
        tasks, draw, deal, _ = piece
        own: Any = deal.own if deal else np.concatenate
        if self.settings.turn_classes and not self.runner.on_features:
            inputs = rotate(inputs, own(self.episodes.rotations(tasks, draw.labels)))
        return inputs, self.runner.transform.noise(own(self._draws(piece)))

    def _draws(self, piece: Piece) -> np.ndarray:
        """[tasks, images, DRAWS]"""
        draws = uniforms(self.seed, Stream.TRAIN_NOISE, piece.tasks, self.episodes.images, DRAWS)
        return np.take_along_axis(draws, piece.draw.places[..., None], 1)

    def _labels(self, labels: np.ndarray) -> list[Tensor]:
        """The support's and the queries'. They are apart in memory, so a method cannot reach the answers."""
        return [
            to_device(side.copy(), self.world.device) for side in np.split(labels, [self.episodes.support], 1)
        ]

    def _whole_tasks(self, inputs: Tensor, noise: Tensor, labels: Tensor, answers: Tensor) -> Tensor:
        inputs, noise = (values.unflatten(0, (len(labels), -1)) for values in (inputs, noise))
        return self._metrics(self.runner.losses(inputs, labels, answers, self.ways, noise))

    def _heads(self, piece: Piece, mine: slice, features: Tensor) -> Tensor:
        labels, answers = self._labels(piece.draw.labels[mine])
        noise = self.runner.transform.noise(self._draws(piece)[mine])
        return self._metrics(self.runner.feature_losses(features, labels, answers, self.ways, noise))

    def _metrics(self, found: Losses) -> Tensor:
        """These tasks' share of the step's loss, accuracy and stage losses."""
        losses, correct = found.by_stage.sum(1), found.accuracy.sum()
        return torch.cat([torch.stack([(losses * self.stage_weights).sum(), correct]), losses]) / self.tasks
