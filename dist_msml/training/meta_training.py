"""Meta-training: each step adapts to some tasks, and lowers the weighted loss of their queries."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_msml.core.world import World
from dist_msml.data.augment import DRAWS, PLAIN, Transform, dropout_keys, turn
from dist_msml.data.episodes import Episodes, Stream, uniforms
from dist_msml.data.pool import Pool, to_device
from dist_msml.data.tasks import Tasks
from dist_msml.evaluation.features import FeatureBank
from dist_msml.evaluation.memory import tasks_at_once
from dist_msml.methods import FeatureMethod, Method
from dist_msml.methods.stiefel_sgd import StiefelSGD
from dist_msml.settings import Settings
from dist_msml.training.engines.base import Part, Update
from dist_msml.training.loop import Phase, scheduled
from msml_kernels.backends import no_autocast


class MetaTraining(Phase):
    """Step k takes tasks k B to (k + 1) B - 1, whatever the number of ranks that share them."""

    def __init__(
        self,
        method: Method,
        pool: Pool,
        settings: Settings,
        world: World,
        validate: Callable[[], None] = lambda: None,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.method, self.pool, self.settings, self.world = method, pool, settings, world
        self._validate, self.check_stop = validate, check_stop
        train, shape = settings.train, settings.train_episode
        self.steps, self.tasks, self.ways = train.steps, train.tasks_per_step, shape.ways
        self.consumes = ("tasks", self.tasks)
        self.episodes = Episodes(pool.counts, shape, settings.seed, Stream.TRAIN)
        self.transform = Transform(settings.data, world.device, train.augment)
        self.support_labels = to_device(self.episodes.support_labels, world.device)
        self.query_labels = to_device(self.episodes.query_labels, world.device)
        self.stage_weights = torch.tensor(list(method.stages.values()), device=world.device)
        method.backbone.choose_trainable(train.backbone)
        self.fixed_features = (
            isinstance(method, FeatureMethod)
            and method.backbone.task_independent
            and train.backbone == "none"
            and not (train.augment != PLAIN or train.turn_classes or method.backbone.has_dropout)
        )
        most = -(-self.tasks // world.size)
        fitting = most if self.fixed_features else tasks_at_once(method, shape, world)
        parts = -(-most // (train.tasks_per_part or fitting))
        self.part_size = -(-most // parts)
        self.update = Update(method, self._adam(), self._head(), 2 + len(method.stages))

    def validate(self) -> None:
        self._validate()

    def rate_factor(self, step: int) -> float:
        return scheduled(self.settings.train, step, self.steps)

    def name_figures(self, figures: list[float]) -> dict[str, float]:
        loss, accuracy, *stages = figures
        row = {"loss": loss, "accuracy": 100 * accuracy}
        row |= {f"loss_after_{step}": value for step, value in zip(self.method.stages, stages, strict=True)}
        (images,) = self.pool.stream([self.episodes.rows([0])], once=True)
        with torch.no_grad():
            sample = Tasks(self.transform(images), self.support_labels[None], self.ways)
            return row | self.method.diagnostics(sample)

    def batches(self, start: int) -> Iterator[list[Part]]:
        steps = range(start, self.steps)
        parts = [slice(at, at + self.part_size) for at in range(0, len(self._mine(0)), self.part_size)]
        if self.fixed_features and steps:
            bank = self._features()
            for step in steps:
                rows = self._rows(self._mine(step))
                yield [partial(self._from_features, bank, rows[part]) for part in parts]
            return
        wanted = (self._rows(self._mine(step)) for step in steps)
        for step, images in zip(steps, self.pool.stream(wanted), strict=True):
            yield [partial(self._from_images, images[part], self._mine(step)[part]) for part in parts]

    def _mine(self, step: int) -> range:
        return self.world.share(range(step * self.tasks, (step + 1) * self.tasks))

    def _rows(self, tasks: range) -> np.ndarray:
        fixed = self.settings.train.fixed_tasks
        return self.episodes.rows([task % fixed for task in tasks] if fixed else tasks)

    def _features(self) -> FeatureBank:
        """Nothing changes an image's features, so those that any step needs are computed once."""
        tasks = range(self.steps * self.tasks)
        wanted = (self._rows(tasks[at : at + 1024]) for at in range(0, len(tasks), 1024))
        return FeatureBank(
            self.method.backbone, self.pool, wanted, self.settings, self.world, self.check_stop
        )

    def augmented(self, images: Tensor, tasks: range) -> Tasks:
        """What the method is given for these tasks, from their pool rows."""
        draws = uniforms(self.settings.seed, Stream.TRAIN_NOISE, tasks, self.episodes.images, DRAWS)
        if self.settings.train.turn_classes:
            images = turn(images, self.episodes.turns(tasks))
        labels = self.support_labels.expand(len(tasks), -1)
        return Tasks(self.transform(images, draws), labels, self.ways, dropout_keys(draws, self.world.device))

    def _from_images(self, images: Tensor, tasks: range) -> Tensor:
        return self._figures(self.method(self.augmented(images, tasks), list(self.method.stages)))

    def _from_features(self, bank: FeatureBank, rows: np.ndarray) -> Tensor:
        assert isinstance(self.method, FeatureMethod)
        support, labels, query = bank.tasks(rows, self.support_labels)
        with no_autocast(support.device):
            return self._figures(
                self.method.classify(support, labels, query, self.ways, list(self.method.stages))
            )

    def _figures(self, logits: Tensor) -> Tensor:
        """logits [stages, tasks, q, n] -> this part's share of the loss, accuracy and stage losses"""
        labels = self.query_labels.expand(logits.shape[:-1])
        losses = F.cross_entropy(logits.movedim(-1, 1).float(), labels, reduction="none").mean(2).sum(1)
        correct = (logits[-1].argmax(-1) == self.query_labels).float().mean(1).sum()
        return torch.cat([torch.stack([(losses * self.stage_weights).sum(), correct]), losses]) / self.tasks

    def _adam(self) -> torch.optim.Optimizer | None:
        train = self.settings.train
        manifold, flat = self.method.head_parameters()
        in_head, in_backbone = {*manifold, *flat}, set(self.method.backbone.parameters())
        trained = [p for p in self.method.parameters() if p.requires_grad and p not in in_head]
        groups = [
            {"params": [p for p in trained if p in in_backbone], "lr": train.lr},
            {"params": [p for p in trained if p not in in_backbone], "lr": train.method_lr or train.lr},
        ]
        speed: dict = {"fused": True} if self.world.device.type == "cuda" else {"foreach": True}
        return torch.optim.Adam([group for group in groups if group["params"]], **speed) if trained else None

    def _head(self) -> torch.optim.Optimizer | None:
        manifold, flat = self.method.head_parameters()
        rate, backend = self.settings.train.head_lr, self.settings.method.backend
        return StiefelSGD(manifold, flat, rate, backend) if manifold or flat else None
