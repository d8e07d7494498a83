"""Finds the setting that was swept, and groups the runs into lines against it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dist_msml.core.errors import UserError, some
from dist_msml.reporting.runs import Run, varying_keys
from dist_msml.settings.identity import differences
from dist_msml.settings.values import to_values

#: Runs that differ in these alone are repeats of one another.
REPEATS = ("seed", "eval.seed", "eval.episodes")
MOST_TIED = 4  # more settings than this that change together are another recipe, not a sweep


@dataclass(frozen=True)
class Sweep:
    key: str
    #: The key, and the settings that change along with it.
    axis: str
    #: For each combination of the other settings that vary: the runs, each with its value of `key`.
    lines: dict[str, list[tuple[Any, Run]]]


def find_sweep(runs: Sequence[Run], key: str | None = None) -> Sweep | None:
    """Against `key`, or against the setting that gives the longest line. None if nothing was swept."""
    done = [run for run in runs if run.results]
    values = [to_values(run.settings) for run in done]
    columns: dict[str, list[Any]] = {name: [row.get(name) for row in values] for name in varying_keys(done)}
    if key is not None and key not in columns:
        raise UserError(
            f"--against {key}: the finished runs differ in {', '.join(columns) or 'no setting'}, not in that"
        )
    data = [f"{run.results['data']} ({run.results['data_hash'][:6]})" for run in done]
    if len({run.results["data_hash"] for run in done}) > 1:
        columns["data"] = data
    if len({(run.settings.method.name, run.results.get("code_hash")) for run in done}) > len(
        {run.settings.method.name for run in done}
    ):
        columns["code"] = [str(run.results.get("code_hash"))[:6] for run in done]
    if key is not None:
        return _against(key, done, columns)
    names = [name for name in columns if name not in REPEATS] or [name for name in columns if name == "seed"]
    sweeps = [_against(name, done, columns) for name in names if len(_tied(name, columns)) <= MOST_TIED]
    best = max(sweeps, key=_merit, default=None)
    if not best or _merit(best)[0] < 2:
        return None
    # A run of another recipe is no part of the sweep, and would flatten it.
    swept = [run for line in best.lines.values() if len(line) > 1 for _, run in line]
    others = [run for run in done if run not in swept]
    strangers = [run for run in others if len(differences(swept[0].settings, run.settings)) > 2 * MOST_TIED]
    return find_sweep([run for run in done if run not in strangers], best.key) if strangers else best


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _merit(sweep: Sweep) -> tuple[int, bool]:
    longest = max(len({str(value) for value, _ in line}) for line in sweep.lines.values())
    return longest, all(is_number(value) for line in sweep.lines.values() for value, _ in line)


def _tied(key: str, columns: dict[str, list[Any]]) -> list[str]:
    """The settings that change exactly when `key` does, as method.stages does with method.steps."""
    ours = list(map(str, columns[key]))
    return [
        name
        for name, column in columns.items()
        if len(set(zip(ours, map(str, column), strict=True))) == len(set(ours)) == len(set(map(str, column)))
    ]


def _against(key: str, runs: list[Run], columns: dict[str, list[Any]]) -> Sweep:
    # Other tasks or other data never share a line, even where they change with `key`.
    apart = [name for name in columns if name != key and name.startswith(("episode.", "eval.split"))]
    tied = [name for name in _tied(key, columns) if name == key or name not in (*apart, "data")]
    others = [name for name in columns if name not in (*REPEATS, *tied)]
    lines: dict[str, list[tuple[Any, Run]]] = {}
    for index, run in enumerate(runs):
        label = ", ".join(f"{name}={columns[name][index]}" for name in others)
        lines.setdefault(label, []).append((columns[key][index], run))
    if len(others) > MOST_TIED:  # too many to list: a line is named after its first run
        lines = {line[0][1].name: line for line in lines.values()}
    along = [name for name in tied if name != key]
    return Sweep(key, f"{key} (with {some(along, 3)})" if along else key, lines)
