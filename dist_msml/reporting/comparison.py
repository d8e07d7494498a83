"""From the cells of a comparison to its rows: seeds joined, differences paired, published results beside."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from dist_msml.data.dataset import Dataset
from dist_msml.evaluation.comparison import Cell, Column
from dist_msml.evaluation.entries import short_name
from dist_msml.reporting.literature import Published, benchmark_of, published
from dist_msml.reporting.runs import Run
from dist_msml.settings.identity import differences

#: A comparison sets these itself, and they have no part in the weights.
SCORING_ONLY = {"eval.episodes", "eval.split"}
ORIGINS = ("data_hash", "code_hash", "outside_data")


@dataclass(eq=False)
class Outcome:
    """A row's result in one column."""

    #: One for each seed.
    cells: list[Cell]
    published: Published | None
    #: Each episode's accuracy less that of the row `against`.
    gains: np.ndarray | None = None

    @property
    def by_seed(self) -> np.ndarray | None:
        """[seeds, episodes], unless a test failed."""
        scores = [cell.score.accuracy for cell in self.cells if cell.score]
        return np.stack(scores) if len(scores) == len(self.cells) else None


@dataclass(eq=False)
class Row:
    data: str
    #: That of uneven queries.
    concentration: float | None
    method: str
    #: They differ only in their seed, or the user has joined them.
    runs: list[Run]
    outcomes: dict[Column, Outcome]
    against: "Row | None" = None

    @property
    def cells(self) -> list[Cell]:
        return [cell for outcome in self.outcomes.values() for cell in outcome.cells]

    @property
    def kind(self) -> str:
        """As the scoring found it."""
        verdicts = [cell.score.transductive for cell in self.cells if cell.score]
        return "transductive" if any(verdicts) else "inductive" if verdicts else "not scored"

    @property
    def section(self) -> str:
        uneven = f", uneven queries (Dirichlet {self.concentration:g})" if self.concentration else ""
        return self.data + uneven

    @property
    def title(self) -> str:
        return self.method + " (not meta-trained)" * self.cells[0].entry.untrained

    @property
    def run_names(self) -> str:
        return ", ".join(run.name for run in self.runs)


def comparison_rows(cells: Sequence[Cell], runs: Sequence[Run], against: str | None = None) -> list[Row]:
    """Section by section, inductive rows first. The reference is the first row of the method `against`."""
    names, benchmark = _data_labels([cell.dataset for cell in cells]), cache(benchmark_of)
    run_at = {run.path: run for run in runs}
    group_of = {run: number for number, group in enumerate(_seed_groups(runs)) for run in group}
    sections: dict[tuple[Dataset, float | None], dict[tuple[Any, ...], list[Cell]]] = {}
    for cell in cells:
        column, entry = cell.column, cell.entry
        section = sections.setdefault(
            (cell.dataset, None if column.file else column.shape.query_dirichlet), {}
        )
        key = (entry.label,) if entry.joined else (entry.label, entry.overrides, group_of[run_at[entry.run]])
        section.setdefault(key, []).append(cell)
    ordered = []
    for (dataset, concentration), section in sections.items():
        rows = []
        for (label, *_), own in section.items():
            seeds = list(dict.fromkeys(run_at[cell.entry.run] for cell in own))
            outcomes = {}
            for column in dict.fromkeys(cell.column for cell in own):
                scored = [cell for cell in own if cell.column is column]
                outcomes[column] = Outcome(scored, _published(benchmark(dataset), scored[0], seeds[0]))
            rows.append(Row(names[dataset], concentration, label, seeds, outcomes))
        by_label = (row for row in rows if row.method == against)
        by_method = (row for row in rows if short_name(row.cells[0].entry.settings.method.name) == against)
        reference = next(chain(by_label, by_method), rows[0])
        for row in rows:
            if row is not reference:
                _pair(row, reference)
        ordered += sorted(rows, key=lambda row: ("inductive", "transductive", "not scored").index(row.kind))
    return ordered


def _pair(row: Row, reference: Row) -> None:
    row.against = reference
    for column, outcome in row.outcomes.items():
        ours, theirs = outcome.by_seed, reference.outcomes[column].by_seed
        if ours is not None and theirs is not None:
            outcome.gains = ours.mean(0) - theirs.mean(0)


def _published(benchmark: str | None, cell: Cell, run: Run) -> Published | None:
    elsewhere = run.results["data_hash"] != cell.dataset.data_hash
    if cell.entry.untrained or elsewhere or cell.column.which.split != "test":
        return None
    return published(benchmark, cell.entry.settings.method, cell.column.shape)


def _seed_groups(runs: Sequence[Run]) -> list[list[Run]]:
    """A copy of a run is no further seed, and neither is a run on other data or of other code."""

    def repeats(run: Run, other: Run) -> bool:
        same_inputs = all(run.results.get(key) == other.results.get(key) for key in ORIGINS)
        return same_inputs and differences(run.settings, other.settings).keys() - SCORING_ONLY == {"seed"}

    groups: list[list[Run]] = []
    for run in runs:
        if group := next((group for group in groups if all(repeats(run, other) for other in group)), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _data_labels(datasets: list[Dataset]) -> dict[Dataset, str]:
    names = {dataset: dataset.name for dataset in datasets}
    return {
        dataset: name if [*names.values()].count(name) == 1 else f"{name} ({dataset.data_hash[:6]})"
        for dataset, name in names.items()
    }
