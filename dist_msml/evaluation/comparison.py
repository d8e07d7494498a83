"""Tunes each entry on validation classes and tests it once, for each data set and task."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tqdm import tqdm

from dist_msml.core.errors import UserError
from dist_msml.core.tensor_file import load_tensors
from dist_msml.core.world import World
from dist_msml.data.dataset import Dataset
from dist_msml.data.episode_file import EpisodeFile
from dist_msml.evaluation.checks import check_unseen, checked_episodes, open_data
from dist_msml.evaluation.entries import Entry
from dist_msml.evaluation.ledger import Exam, Ledger, Score, Unusable
from dist_msml.evaluation.scoring import NotFiniteError
from dist_msml.evaluation.tuning import Trial, draw_trials, tuning_data
from dist_msml.runs.checkpoint import Provenance
from dist_msml.runs.folder import RunFolder, read_json
from dist_msml.settings import EpisodeSettings, EvalSettings
from dist_msml.settings.values import to_values

FAILURES = (Unusable, NotFiniteError)


@dataclass(frozen=True, eq=False)
class Column:
    """The episodes that every entry meets."""

    shape: EpisodeSettings
    which: EvalSettings
    file: EpisodeFile | None = None
    file_name: str | None = None

    @property
    def title(self) -> str:
        return f"{self.shape.ways}-way {self.shape.shots}-shot" + f" ({self.file_name})" * bool(self.file)


@dataclass(eq=False)
class Cell:
    entry: Entry
    dataset: Dataset
    column: Column
    #: Whose validation classes chose the settings, among how many trials, and why any other trial failed.
    tuned_on: Dataset | None = None
    trials: int = 0
    failed_trials: list[str] = field(default_factory=list)
    chosen: Trial = field(default_factory=dict)
    val_accuracy: float | None = None
    #: A test has one of these two.
    score: Score | None = None
    error: str | None = None


@dataclass(frozen=True)
class _Setup:
    """One run on one data set."""

    tests: list[Exam]
    tuning: list[Exam]
    #: Says where the run's base classes are, if they are among the data sets given.
    overrides: list[str]


class Comparison:
    """Making one checks all that can be checked before any scoring."""

    def __init__(
        self, entries: Sequence[Entry], paths: Sequence[str], columns: Sequence[Column], budget: int
    ) -> None:
        """Without `paths`, each run is scored on its own data."""
        self.columns, self._tests = columns, cache(self._checked_tests)
        self._known: dict[str, Dataset] = {}
        self._paths = {self._open(path): path for path in paths}
        setups = {run: self._setups(run) for run in dict.fromkeys(entry.run for entry in entries)}
        self.work: list[tuple[Entry, _Setup, list[Trial]]] = []
        for entry in entries:
            trials = draw_trials(entry.space, to_values(entry.settings), budget)
            self.work += [(entry, setup, trials if len(trials) > 1 else []) for setup in setups[entry.run]]

    def run(self, folder: Path, world: World) -> list[Cell]:
        """`folder` keeps the scores, so that the same call resumes."""
        ledger, cells = Ledger(folder, world), []
        total = sum(len(trials) * len(setup.tuning) + len(setup.tests) for _, setup, trials in self.work)
        with world.progress("compare", total, "score") as bar:
            for entry, setup, trials in self.work:
                row = self._score(entry, setup, trials, ledger, bar)
                ledger.release()
                accuracies = (f"{cell.score.accuracy.mean():.2f}" if cell.score else "failed" for cell in row)
                where = f"{entry.run}, {row[0].dataset.name}"
                world.say(f"{entry.label} on {where}: {' / '.join(accuracies)}")
                cells += row
        if ledger.reused:
            world.say(f"{ledger.reused} of {total} scores were taken from {folder}.")
        return cells

    def _score(
        self, entry: Entry, setup: _Setup, trials: list[Trial], ledger: Ledger, bar: tqdm
    ) -> list[Cell]:
        def score(trial: Trial, exam: Exam) -> Score:
            changes = [f"{key}={json.dumps(value)}" for key, value in trial.items()]
            try:
                return ledger.score(entry.run, [*entry.overrides, *setup.overrides, *changes], exam)
            finally:
                bar.update()

        cells = [Cell(entry, setup.tests[0].dataset, column) for column in self.columns]
        for trial in trials:  # outermost, so that a trial's method is built once for all the columns
            for cell, exam in zip(cells, setup.tuning, strict=False):
                try:
                    accuracy = float(score(trial, exam).accuracy.mean())
                except FAILURES as error:
                    cell.failed_trials.append(str(error))
                    continue
                cell.tuned_on, cell.trials = exam.dataset, cell.trials + 1
                if cell.val_accuracy is None or accuracy > cell.val_accuracy:
                    cell.chosen, cell.val_accuracy = trial, accuracy
        for cell, exam in zip(cells, setup.tests, strict=True):
            try:
                cell.score = score(cell.chosen, exam)
            except FAILURES as error:
                cell.error = str(error)
        return cells

    def notes(self) -> list[str]:
        untuned = {
            (e.run, it.tests[0].dataset): None for e, it, trials in self.work if trials and not it.tuning
        }
        return [
            f"Methods on {run} are not tuned for {dataset.name}: there are no validation classes that its "
            "weights have not seen, and that fill these tasks."
            for run, dataset in untuned
        ]

    def _open(self, path: str | None) -> Dataset:
        dataset = open_data(path)
        return self._known.setdefault(dataset.data_hash, dataset)

    def _checked_tests(self, dataset: Dataset) -> list[Exam]:
        exams = [
            Exam(dataset, c.which, c.shape, checked_episodes(dataset, c.which, c.shape, c.file))
            for c in self.columns
        ]
        dataset.verify({"val", *(column.which.split for column in self.columns)} & {*dataset.splits})
        return exams

    def _setups(self, run: Path) -> list[_Setup]:
        folder = RunFolder(run)
        data, data_hash = folder.settings().data, read_json(folder.results)["data_hash"]
        provenance = Provenance(**load_tensors(folder.model)[1])
        datasets = list(self._paths) or [self._open(data.path)]
        with suppress(UserError):  # it may be gone, and only some methods need it
            self._open(data.path)
        own = [dataset for known, dataset in self._known.items() if known == data_hash]
        moved = [f"data.path={self._paths[dataset]}" for dataset in own if dataset in self._paths]
        setups = []
        for dataset in datasets:
            tests = self._tests(dataset)
            try:
                for split in {exam.which.split for exam in tests}:
                    check_unseen(dataset, split, provenance)
            except UserError as error:
                raise UserError(f"{run}: {error}") from None
            # Base classes may be fitted on even where the weights record no training on them.
            candidates = [d for d in (dataset, *own) if not (d in own and "val" in data.training_splits)]
            source = tuning_data(candidates, dataset, provenance.classes, [exam.shape for exam in tests])
            tuning = [Exam(source, _for_tuning(exam.which), exam.shape) for exam in tests if source]
            setups.append(_Setup(tests, tuning, moved))
        return setups


def _for_tuning(which: EvalSettings) -> EvalSettings:
    """A table of the validation split at least shows other episodes than those that chose its settings."""
    seed = which.seed + (which.split == "val")
    return which.model_copy(update={"split": "val", "episodes": which.val_episodes, "seed": seed})
