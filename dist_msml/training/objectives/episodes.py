"""Meta-training: each step adapts to some tasks, and lowers the weighted loss of their queries."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import tee

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_msml.core.streams import Stream, uniforms
from dist_msml.core.world import World
from dist_msml.data.augment import DRAWS, PLAIN, turn
from dist_msml.data.episodes import Draw, Episodes
from dist_msml.data.pool import Pool, to_device
from dist_msml.data.tasks import Tasks
from dist_msml.evaluation.runner import TaskRunner
from dist_msml.methods import Method
from dist_msml.models.trainable import choose_trainable
from dist_msml.settings import DataSettings, EpisodeSettings, TrainSettings
from dist_msml.training.engines.base import Part, Update
from dist_msml.training.phase import Phase, scheduled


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
        self.cures = ["a lower train.lr", *method.cures_for_divergence()]
        self.episodes = Episodes(pool.counts, shape, seed, Stream.TRAIN)
        self.stage_weights = torch.tensor(list(method.stages.values()), device=world.device)
        choose_trainable(method.backbone, settings.backbone)
        noisy = settings.augment != PLAIN or settings.turn_classes or method.backbone.has_dropout
        self.runner = TaskRunner(method, data, world, settings.augment, noisy or settings.backbone != "none")
        most, s = -(-self.tasks // world.size), self.episodes.support
        fitting = self.runner.tasks_at_once(s, self.episodes.images - s, shape.ways, len(method.stages))
        parts = -(-most // (settings.tasks_per_part or fitting))
        self.part_size = -(-most // parts)
        self.update = Update(method, *method.build_optimizers(settings), 2 + len(method.stages))

    def rate_factor(self, step: int) -> float:
        return scheduled(self.settings, step, self.steps)

    def name_metrics(self, metrics: list[float]) -> dict[str, float]:
        loss, accuracy, *stages = metrics
        row = {"loss": loss, "accuracy": 100 * accuracy}
        row |= {f"loss_after_{step}": value for step, value in zip(self.method.stages, stages, strict=True)}
        draw = self.episodes.draw([0])
        (images,) = self.pool.stream([draw.rows], once=True)
        with torch.no_grad():
            sample = Tasks(self.runner.transform(images), self._labels(draw.labels)[0], self.ways)
            return row | self.method.diagnostics(sample)

    def batches(self, start: int) -> Iterator[Iterable[Part]]:
        if start == self.steps:
            return
        every = self._episodes(range(self.steps * self.tasks))
        source = self.runner.source(self.pool, self.episodes.rows_of(every), self.check_stop)
        mine = [
            self.world.share(range(step * self.tasks, (step + 1) * self.tasks))
            for step in range(start, self.steps)
        ]
        ahead, draws = tee(self.episodes.draw(self._episodes(tasks)) for tasks in mine)
        for tasks, inputs, draw in zip(mine, source.stream(draw.rows for draw in ahead), draws, strict=True):
            parts = (slice(at, at + self.part_size) for at in range(0, len(tasks), self.part_size))
            yield [
                partial(self._metrics, inputs[part], tasks[part], Draw(*(x[part] for x in draw)))
                for part in parts
            ]

    def augmented(self, inputs: Tensor, tasks: range, draw: Draw) -> tuple[Tensor, np.ndarray | None]:
        """The tasks' inputs with their classes rotated, and each image's draws for the runner."""
        if self.runner.on_features:
            return inputs, None
        if self.settings.turn_classes:
            inputs = turn(inputs, self.episodes.turns(tasks, draw.labels))
        noise = uniforms(self.seed, Stream.TRAIN_NOISE, tasks, self.episodes.images, DRAWS)
        return inputs, np.take_along_axis(noise, draw.places[..., None], 1)

    def _episodes(self, tasks: range) -> Sequence[int]:
        fixed = self.settings.fixed_tasks
        return [task % fixed for task in tasks] if fixed else tasks

    def _labels(self, labels: np.ndarray) -> list[Tensor]:
        """The support's and the queries'. They are apart in memory, so a method cannot reach the answers."""
        return [
            to_device(part.copy(), self.world.device) for part in np.split(labels, [self.episodes.support], 1)
        ]

    def _metrics(self, inputs: Tensor, tasks: range, draw: Draw) -> Tensor:
        """These tasks' share of the step's loss, accuracy and stage losses."""
        (inputs, noise), (labels, answers) = self.augmented(inputs, tasks, draw), self._labels(draw.labels)
        logits = self.runner(inputs, labels, self.ways, list(self.method.stages), noise)
        losses = (
            F.cross_entropy(logits.movedim(-1, 1), answers.expand(logits.shape[:-1]), reduction="none")
            .mean(2)
            .sum(1)
        )
        correct = (logits[-1].argmax(-1) == answers).float().mean(1).sum()
        return torch.cat([torch.stack([(losses * self.stage_weights).sum(), correct]), losses]) / self.tasks
