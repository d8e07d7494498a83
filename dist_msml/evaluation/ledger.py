"""Scores an entry once. Each score is kept under a hash of all that decides it, so none can go stale."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dist_msml.core.errors import UserError
from dist_msml.core.files import file_hash
from dist_msml.core.plugins import own_code_hash
from dist_msml.core.tensor_file import load_tensors, save_tensors
from dist_msml.core.world import World
from dist_msml.data.dataset import Dataset
from dist_msml.data.episodes import Episodes
from dist_msml.evaluation.checks import check_unseen
from dist_msml.evaluation.fitting import fitted
from dist_msml.evaluation.results import final_scores, plugins_hash
from dist_msml.evaluation.scoring import Scorer
from dist_msml.methods import resolve
from dist_msml.runs.checkpoint import Provenance
from dist_msml.runs.folder import RunFolder
from dist_msml.runs.trained import TrainedRun, load_trained, portable
from dist_msml.settings import EpisodeSettings, EvalSettings
from dist_msml.settings.identity import PLACEMENT
from dist_msml.settings.recipes import overridden
from dist_msml.settings.values import to_values


@dataclass(frozen=True, eq=False)
class Exam:
    """Some episodes of one split."""

    dataset: Dataset
    which: EvalSettings
    shape: EpisodeSettings
    #: Those of an episode file.
    listed: Episodes | None = None


class Score(NamedTuple):
    #: Each episode's, in percent.
    accuracy: np.ndarray
    transductive: bool
    #: `Episodes.facts`
    facts: dict[str, Any]


class Unusable(UserError):
    """These settings cannot be scored on this run and split."""


class Ledger:
    """Every rank makes the same calls, and rank 0 keeps the files."""

    def __init__(self, folder: Path, world: World) -> None:
        self.folder, self.world = folder, world
        #: How many scores were found, and not computed.
        self.reused = 0
        self._stored, self._unseen = cache(self._read_run), cache(_check_unseen)
        self._loaded = lru_cache(1)(lambda run, overrides: fitted(load_trained(run, overrides), world))
        self._scorers: dict[Exam, Scorer] = {}

    def score(self, run: Path, overrides: Sequence[str], exam: Exam) -> Score:
        try:
            path = self.folder / f"{self._key(run, overrides, exam)}.safetensors"
        except UserError as error:
            raise Unusable(error) from None
        if score := self.world.from_leader(lambda: _read(path)):
            self.reused += 1
            return score
        try:
            loaded = self._loaded(run, tuple(overrides))
            self._unseen(exam.dataset, exam.which.split, tuple(loaded.provenance.classes))
        except UserError as error:
            raise Unusable(error) from None
        scorer = self._scorer(loaded, exam)
        scores = final_scores(scorer, loaded.method)
        score = Score(scores.final, scores.transductive, scorer.episodes.facts(scorer.count))
        self.world.from_leader(lambda: _write(path, score))
        return score

    def release(self) -> None:
        """Let go of the features in memory, which only one entry's trials share."""
        self._scorers.clear()

    def _scorer(self, run: TrainedRun, exam: Exam) -> Scorer:
        if exam not in self._scorers:
            self._scorers[exam] = Scorer(
                exam.dataset,
                exam.which,
                exam.shape,
                run.settings.data,
                self.world,
                settled=True,
                listed=exam.listed,
            )
        return self._scorers[exam]

    def _read_run(self, run: Path) -> tuple[dict[str, Any], list[str]]:
        folder = RunFolder(run)
        return portable(folder.values()), [file_hash(folder.model), file_hash(folder.results)]

    def _key(self, run: Path, overrides: Sequence[str], exam: Exam) -> str:
        values, hashes = self._stored(run)
        settings, which = resolve(overridden(values, overrides)), exam.which
        both = (values, to_values(settings))  # which keys differ decides which of the run's tensors are kept
        parts = [
            *({k: v for k, v in part.items() if not k.startswith(PLACEMENT)} for part in both),
            *hashes,
            plugins_hash(settings),
            own_code_hash(),
            (torch.__version__, np.__version__, self.world.device.type, self.world.precision),
            (exam.dataset.data_hash, which.model_dump(), exam.shape.model_dump()),
            exam.listed and exam.listed.facts(which.episodes),
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _check_unseen(dataset: Dataset, split: str, classes: tuple[str, ...]) -> None:
    check_unseen(dataset, split, Provenance(list(classes)))


def _read(path: Path) -> Score | None:
    try:
        tensors, facts = load_tensors(path)
    except (UserError, FileNotFoundError):  # a damaged score is computed again
        return None
    return Score(tensors["accuracy"].numpy(), **facts)


def _write(path: Path, score: Score) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    facts = {"transductive": score.transductive, "facts": score.facts}
    save_tensors(path, {"accuracy": torch.from_numpy(score.accuracy)}, facts)
