"""Runs a method on fixed episodes. It changes no weight or buffer, and draws no random number."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import tee

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_msml.core.errors import UserError
from dist_msml.core.streams import Stream
from dist_msml.core.world import World
from dist_msml.data.dataset import Dataset
from dist_msml.data.episodes import Episodes
from dist_msml.data.pool import Pool, to_device
from dist_msml.evaluation.features import FeatureBank
from dist_msml.evaluation.probe import Coupling, probe
from dist_msml.evaluation.runner import TaskRunner
from dist_msml.evaluation.sharing import Deal
from dist_msml.methods import Method
from dist_msml.methods.base import cosine_to_means
from dist_msml.settings import DataSettings, EpisodeSettings, EvalSettings

CURVE_STEPS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
MOST_TASKS, MOST_ON_FEATURES = 64, 2048  # at once: enough to fill a GPU


class NotFiniteError(UserError):
    """A score would be meaningless."""

    def __init__(self, cause: str, method: Method, bf16: bool = False) -> None:
        cures = " or ".join([*method.cures_for_divergence(), *["precision=fp32"] * bf16])
        super().__init__(f"{cause}. Try {cures}." if cures else f"{cause}.")


@dataclass(frozen=True)
class Scores:
    """Each episode's accuracy in percent."""

    by_step: dict[int, np.ndarray]
    loss: float
    #: That of cosine to the class means on the same transformed features, where features are computed once.
    cosine: np.ndarray | None
    transductive: bool
    #: On rank 0, the first episode's logits [q, ways].
    first: Tensor | None

    @property
    def final(self) -> np.ndarray:
        return self.by_step[max(self.by_step)]

    def curve(self) -> dict[str, float]:
        return {str(step): float(values.mean()) for step, values in self.by_step.items()}


@contextmanager
def evaluating(method: Method) -> Iterator[None]:
    """Without gradients, and with a method's own dropout and batch norm layers at rest."""
    was_training = method.training
    method.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        method.train(was_training)


class Scorer:
    """The first episodes of a split. They depend on `eval.seed`, so all runs meet the same ones.

    `settled` says that the backbone has its final weights, so that its features are worth keeping.
    `listed` are episodes to take in place of those of the seed.
    """

    def __init__(
        self,
        dataset: Dataset,
        which: EvalSettings,
        shape: EpisodeSettings,
        data: DataSettings,
        world: World,
        check_stop: Callable[[], None] = lambda: None,
        *,
        settled: bool = False,
        listed: Episodes | None = None,
    ) -> None:
        self.dataset, self.which, self.shape, self.data = dataset, which, shape, data
        self.world, self.check_stop, self.count = world, check_stop, which.episodes
        self.pool = Pool(dataset, [which.split], data, data.scoring_budget, world.device)
        stream = Stream.VAL if which.split == "val" else Stream.TEST
        self.episodes = listed or Episodes(self.pool.counts, shape, which.seed, stream)
        self.settled = settled
        self.source: Pool | FeatureBank | None = None

    def score(self, method: Method) -> Scores:
        with evaluating(method):
            return self._score(TaskRunner(method, self.data, self.world))

    def _score(self, runner: TaskRunner) -> Scores:
        method, world, ways, s = runner.method, self.world, self.shape.ways, self.episodes.support
        queries = self.episodes.images - s
        steps = sorted({*method.stages, *(step for step in CURVE_STEPS if step < max(method.stages))})
        changing = not self.settled and any(p.requires_grad for p in method.backbone.parameters())
        if self.source is None or changing:
            wanted = self.episodes.rows_of(range(max(2, self.count)))  # the probe takes two
            self.source = runner.source(self.pool, wanted, self.check_stop, keep=not changing)
        most = MOST_ON_FEATURES if runner.on_features else MOST_TASKS
        at_once = min(runner.tasks_at_once(s, queries, ways, len(steps)), most, -(-self.count // world.size))
        coupling = self._probe(runner, steps, at_once > 1)
        # A row for each step, then the cosine baseline, then the loss.
        table, first = torch.zeros(len(steps) + 2, self.count, device=world.device), None
        # A method that mixes the tasks of a batch would learn from the other episodes.
        dealt = self.count < world.size and runner.can_deal(self.episodes.images)
        source, run = self.source, runner.classify if dealt else runner.__call__
        if isinstance(source, FeatureBank):  # an image is in many episodes, and is transformed once
            source = source.mapped(method.feature_transforms) if method.feature_transforms else source
            run = runner.classify_transformed
        batches = self._dealt(runner) if dealt else self._batches(source, 1 if coupling.tasks else at_once)
        with world.progress(self.which.split, self.count, "episode", quiet=True) as bar:
            for chunk, inputs, labels in batches:
                columns, known, answers = slice(chunk.start, chunk.stop), labels[:, :s].clone(), labels[:, s:]
                if runner.on_features:
                    baseline = cosine_to_means(inputs[:, :s], known, inputs[:, s:], ways)
                    table[-2, columns] = (baseline.argmax(-1) == answers).sum(-1)
                logits = run(inputs, known, ways, steps)
                table[:-2, columns] = (logits.argmax(-1) == answers).sum(-1)
                table[-1, columns] = F.cross_entropy(logits[-1].mT, answers, reduction="none").mean(1)
                first = logits[-1, 0] if chunk.start == 0 else first
                bar.update(min(len(chunk) * world.size, self.count - bar.n))
        *correct, cosine, losses = world.sum(table).double().cpu().numpy()
        if broken := np.count_nonzero(~np.isfinite(losses)):
            raise NotFiniteError(
                f"the loss is not finite on {broken} of {self.count} {self.which.split} episodes",
                method,
                self.world.bf16,
            )
        percent = 100 / queries
        by_step = {step: row * percent for step, row in zip(steps, correct, strict=True)}
        return Scores(
            by_step,
            float(losses.mean()),
            cosine * percent if runner.on_features else None,
            coupling.queries,
            first,
        )

    def _probe(self, runner: TaskRunner, steps: list[int], batched: bool) -> Coupling:
        draw = self.episodes.draw([0, 1])
        (pair,) = self._inputs([draw.rows])
        labels = to_device(draw.labels[0, : self.episodes.support].copy(), self.world.device)
        return probe(runner, pair, labels, self.shape.ways, steps, batched)

    def _inputs(self, rows: Iterable[np.ndarray]) -> Iterator[Tensor]:
        assert self.source is not None
        return self.source.stream(rows)

    def _batches(self, source: Pool | FeatureBank, size: int) -> Iterator[tuple[range, Tensor, Tensor]]:
        """This rank's episodes, with their inputs and labels. All ranks check for a stop equally often."""
        rank, ranks = self.world.rank, self.world.size
        chunks = [range(self.count)[at + size * rank :][:size] for at in range(0, self.count, size * ranks)]
        ahead, draws = tee(map(self.episodes.draw, chunks))
        for chunk, inputs, draw in zip(
            chunks, source.stream(draw.rows for draw in ahead), draws, strict=True
        ):
            self.check_stop()
            if chunk:
                yield chunk, inputs, to_device(draw.labels, self.world.device)

    def _dealt(self, runner: TaskRunner) -> Iterator[tuple[range, Tensor, Tensor]]:
        """The same with features, where there are fewer episodes than ranks: all ranks embed the images."""
        deal = Deal(self.count, self.episodes.support, self.episodes.images, self.world)
        draw = self.episodes.draw(range(self.count))
        (pixels,) = self._inputs([deal.own(draw.rows)])
        features = deal.gather(runner.embed(pixels, deal.how(runner.method.backbone)))
        if chunk := range(self.count)[deal.heads]:
            yield chunk, features[deal.heads], to_device(draw.labels[deal.heads], self.world.device)
