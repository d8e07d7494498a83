"""Runs a method on fixed episodes. It changes no weight or buffer, and draws no random number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_msml.core.errors import UserError
from dist_msml.core.world import World
from dist_msml.data.augment import Transform
from dist_msml.data.dataset import Dataset
from dist_msml.data.episodes import Episodes, Stream
from dist_msml.data.pool import Pool, to_device
from dist_msml.data.tasks import Tasks
from dist_msml.evaluation.features import FeatureBank
from dist_msml.evaluation.memory import scoring_budget, tasks_at_once, work_bytes
from dist_msml.methods import FeatureMethod, Method
from dist_msml.methods.protonet import cosine_to_means
from dist_msml.settings import Settings

CURVE_STEPS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
MOST_TASKS = 64  # enough images to fill a GPU, and few enough to leave every rank a share


class NotFiniteError(UserError):
    """A score would be meaningless."""


@dataclass(frozen=True)
class Scores:
    """Each episode's accuracy in percent."""

    by_step: dict[int, np.ndarray]
    loss: float
    #: That of cosine to the class means on the same features, where features are computed once.
    cosine: np.ndarray | None

    @property
    def final(self) -> np.ndarray:
        return self.by_step[max(self.by_step)]

    def curve(self) -> dict[str, float]:
        return {str(step): float(values.mean()) for step, values in self.by_step.items()}


class Scorer:
    """The first `count` episodes of a split. They depend on `eval.seed`, so all runs meet the same ones."""

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        count: int,
        settings: Settings,
        world: World,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.split, self.count, self.settings, self.world = split, count, settings, world
        self.check_stop = check_stop
        self.pool = Pool(dataset, [split], settings.data, scoring_budget(settings), world.device)
        stream = Stream.VAL if split == "val" else Stream.TEST
        self.episodes = Episodes(self.pool.counts, settings.episode, settings.eval.seed, stream)
        self.support_labels = to_device(self.episodes.support_labels, world.device)
        self.query_labels = to_device(self.episodes.query_labels, world.device)
        self.bank: FeatureBank | None = None

    @torch.no_grad()
    def score(self, method: Method) -> Scores:
        steps = sorted({*method.stages, *(step for step in CURVE_STEPS if step < max(method.stages))})
        # A row for each step, then the cosine baseline, then the loss.
        table = torch.zeros(len(steps) + 2, self.count, device=self.world.device)
        if isinstance(method, FeatureMethod) and method.backbone.task_independent:
            batches = self._from_features(method, steps)
        else:
            batches = self._from_images(method, steps)
        with self.world.progress(self.split, self.count, "episode", quiet=True) as bar:
            for chunk, logits in batches:
                columns = slice(chunk.start, chunk.stop)
                table[: len(logits), columns] = (logits.argmax(-1) == self.query_labels).sum(-1)
                labels = self.query_labels.expand(len(chunk), -1)
                table[-1, columns] = F.cross_entropy(
                    logits[len(steps) - 1].mT, labels, reduction="none"
                ).mean(1)
                bar.update(min(len(chunk) * self.world.size, self.count - bar.n))
        *correct, cosine, losses = self.world.sum(table).double().cpu().numpy()
        if broken := np.count_nonzero(~np.isfinite(losses)):
            raise NotFiniteError(
                f"the loss is not finite on {broken} of {self.count} {self.split} episodes. "
                "Try a lower method.step_size or train.lr, method.feature_length=10, or method.retract=true."
            )
        percent = 100 / len(self.query_labels)
        by_step = {step: row * percent for step, row in zip(steps, correct, strict=True)}
        return Scores(by_step, float(losses.mean()), cosine * percent if self.bank else None)

    def _chunks(self, size: int) -> list[range]:
        """This rank's chunks, padded with empty ones so that all ranks check for a stop equally often."""
        starts = range(size * self.world.rank, self.count + size * self.world.rank, size * self.world.size)
        return [range(self.count)[start : start + size] for start in starts]

    def _from_images(self, method: Method, steps: list[int]) -> Iterator[tuple[range, Tensor]]:
        shape, transform = self.settings.episode, Transform(self.settings.data, self.world.device)
        chunks = self._chunks(min(tasks_at_once(method, shape, self.world), MOST_TASKS))
        for chunk, images in zip(chunks, self.pool.stream(map(self.episodes.rows, chunks)), strict=True):
            self.check_stop()
            if chunk:
                tasks = Tasks(transform(images), self.support_labels.expand(len(chunk), -1), shape.ways)
                with self.world.autocast():
                    logits = method(tasks, steps)
                yield chunk, logits.float()

    def _from_features(self, method: FeatureMethod, steps: list[int]) -> Iterator[tuple[range, Tensor]]:
        backbone, ways, images = method.backbone, self.settings.episode.ways, self.episodes.images
        if self.bank is None or any(parameter.requires_grad for parameter in backbone.parameters()):
            everything = range(self.count)
            wanted = (self.episodes.rows(everything[at : at + 256]) for at in range(0, self.count, 256))
            self.bank = FeatureBank(backbone, self.pool, wanted, self.settings, self.world, self.check_stop)
        episode_bytes = 4 * images * (3 * backbone.features + 2 * ways * len(steps))
        for chunk in self._chunks(min(max(1, work_bytes(self.world) // episode_bytes), 2048)):
            self.check_stop()
            if chunk:
                task = (*self.bank.tasks(self.episodes.rows(chunk), self.support_labels), ways)
                yield chunk, torch.cat([method.classify(*task, steps), cosine_to_means(*task)[None]])
