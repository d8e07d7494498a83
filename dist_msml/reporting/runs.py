"""What a report knows of a run. All of it comes from the run's folder."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dist_msml.core.errors import UserError
from dist_msml.runs.folder import RunFolder, read_json
from dist_msml.settings import Settings
from dist_msml.settings.identity import differences

#: Runs that agree in these met the same episodes, in the same order.
EPISODE_KEYS = ("data_hash", "split", "ways", "shots", "queries", "episode_seed")


@dataclass(eq=False)
class Run:
    name: str
    settings: Settings
    metrics: list[dict[str, Any]] = field(default_factory=list)
    #: Empty until the run has finished.
    results: dict[str, Any] = field(default_factory=dict)
    #: Each test episode's accuracy.
    episodes: np.ndarray | None = None
    sample: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    path: Path = Path()

    @property
    def episode_key(self) -> tuple[Any, ...]:
        return (*(self.results[key] for key in EPISODE_KEYS), self.results.get("query_dirichlet"))

    def curve(self, phase: str, key: str) -> list[tuple[float, float]]:
        """(step, value) of the lines of metrics that have this key."""
        rows = (row for row in self.metrics if row.get("phase") == phase and row.get(key) is not None)
        return [(row["step"], row[key]) for row in rows]


def read_runs(paths: Sequence[str | Path]) -> list[Run]:
    """The runs in these folders, each once and in order. A folder of runs stands for all of them."""
    folders = list(
        {
            folder.resolve(): folder for path in paths for folder in _run_folders(Path(path).expanduser())
        }.values()
    )
    return [_read(RunFolder(folder), name) for folder, name in zip(folders, _names(folders), strict=True)]


def varying_keys(runs: Sequence[Run]) -> list[str]:
    """The settings that make these runs compute different things."""
    return list(dict.fromkeys(key for run in runs for key in differences(runs[0].settings, run.settings)))


def _run_folders(path: Path) -> list[Path]:
    if not path.is_dir():
        raise UserError(f"there is no run folder {path}")
    if found := list(_runs_under(path)):
        return found
    raise UserError(f"{path} is not a run folder, nor a folder of runs: there is no config.yaml")


def _runs_under(path: Path) -> Iterator[Path]:
    if RunFolder(path).config.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _runs_under(child)


def _names(folders: list[Path]) -> list[str]:
    """The last part of each path, and as many before it as tell the runs apart."""
    parts = [Path(os.path.abspath(folder)).parts for folder in folders]
    depths = [1] * len(parts)
    while True:
        names = [str(Path(*part[-depth:])) for part, depth in zip(parts, depths, strict=True)]
        uses = Counter(names)
        if len(uses) == len(names):
            return [os.fsencode(name).decode(errors="replace") for name in names]
        depths = [depth + (uses[name] > 1) for name, depth in zip(names, depths, strict=True)]


def _read(folder: RunFolder, name: str) -> Run:
    try:
        run = Run(name, folder.settings(), path=folder.path)
    except UserError as error:
        raise UserError(f"{folder.config}: {error}") from None
    damaged = 0
    for line in folder.metrics.read_bytes().splitlines() if folder.metrics.is_file() else []:
        try:
            run.metrics.append(json.loads(line))
        except ValueError:
            damaged += 1
    if damaged:
        run.notes.append(f"{damaged} line(s) of metrics.jsonl are cut or damaged, and are left out.")
    if not folder.results.is_file():
        last = next((row for row in reversed(run.metrics) if row["phase"] != "val"), None)
        where = f"has reached {last['phase']} step {last['step']}" if last else "has logged no step"
        run.notes.append(f"Unfinished: it {where}, and has no test result.")
        return run
    run.results = read_json(folder.results)
    if missing := [key for key in ("accuracy", "ci95", *EPISODE_KEYS) if key not in run.results]:
        raise UserError(f"{folder.results} is damaged: it has no {', '.join(missing)}")
    if folder.episodes.is_file():
        run.episodes = np.array(read_json(folder.episodes)["accuracy"])
    else:
        run.notes.append("It has no episodes.json, so it has no paired difference.")
    run.sample = read_json(folder.sample) if folder.sample.is_file() else None
    return run
