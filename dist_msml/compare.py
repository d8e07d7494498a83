"""Tune methods on validation classes with an equal budget, test each once, and print one table."""

__lazy_modules__ = [
    "dist_msml.core.world",
    "dist_msml.data.episode_file",
    "dist_msml.evaluation.comparison",
    "dist_msml.evaluation.entries",
    "dist_msml.reporting.comparison",
    "dist_msml.reporting.comparison_table",
    "dist_msml.reporting.runs",
    "dist_msml.runs.folder",
]

import argparse
import os
import re
from pathlib import Path

from dist_msml.core.errors import UserError, reported_errors
from dist_msml.core.process import accept_local_rank, tune_process
from dist_msml.core.world import join_world
from dist_msml.data.episode_file import read_episode_file
from dist_msml.evaluation.comparison import Column, Comparison
from dist_msml.evaluation.entries import NamedRow, plan_entries, short_name
from dist_msml.reporting.comparison import comparison_rows
from dist_msml.reporting.comparison_table import FILES, write_comparison
from dist_msml.reporting.files import check_replaceable
from dist_msml.reporting.runs import Run, read_runs
from dist_msml.runs.folder import RunFolder

TRIALS, TUNING_EPISODES = 10, 200


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="dist-msml compare",
        usage="%(prog)s RUN_DIR... [KEY=VALUE ...] [--methods A,B] [--shots 1,5] [--data DIR...] [--out DIR]",
        description=__doc__,
        epilog="Example: runs/mine --methods simpleshot,tim,my_head.py:Head --shots 1,5",
        allow_abbrev=False,
    )
    add = parser.add_argument

    def add_list(flag: str, metavar: str, text: str) -> None:
        add(flag, metavar=metavar, type=_names, action="extend", default=[], help=text)

    add("runs", metavar="RUN_DIR", nargs="+", help="a finished run, or a folder of runs")
    add_list("--methods", "A,B", "to score on each run's backbone, beside its own method")
    add_list("--shots", "1,5", "a column for each (default: the first run's)")
    add_list("--query-dirichlet", "even,2", "even queries or a concentration (default: the first run's)")
    add("--data", metavar="DIR", nargs="+", action="extend", default=[], help="(default: each run's own)")
    add("--episodes", metavar="FILE", nargs="+", action="extend", default=[], help="a column for each file")
    row = "one more row: its name, then any runs and KEY=VALUE of its own"
    add("--row", metavar=("NAME", "WORD"), nargs="+", action="append", default=[], help=row)
    add("--trials", type=int, default=TRIALS, help=f"for each method; 1 tunes nothing (default: {TRIALS})")
    add("--against", metavar="METHOD", help="for the paired differences (default: the first row)")
    add("--out", metavar="DIR", type=Path, default="comparison", help="(default: comparison)")
    accept_local_rank(parser)
    arguments, overrides = parser.parse_known_intermixed_args(argv)
    for words in (arguments.runs, arguments.data, arguments.episodes):  # each takes whatever follows it
        words[:], taken = _paths_and_overrides(words)
        overrides += taken
    if unknown := [word for word in overrides if "=" not in word]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if not arguments.runs or arguments.trials < 1:
        parser.error("--trials is at least 1" if arguments.runs else "name a run's folder")
    tune_process()
    with reported_errors():
        _compare(arguments, [override.removeprefix("--") for override in overrides])


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _paths_and_overrides(words: list[str]) -> tuple[list[str], list[str]]:
    overrides = [word for word in words if re.match(r"[\w.+-]+=", word) and not os.path.exists(word)]
    return [word for word in words if word not in overrides], overrides


def _compare(arguments: argparse.Namespace, overrides: list[str]) -> None:
    def take(*prefixes: str) -> list[str]:
        taken = [override for override in overrides if override.startswith(prefixes)]
        overrides[:] = [override for override in overrides if override not in taken]
        return taken

    def paths(words: list[str]) -> list[Path]:
        return [known[run.path.resolve()] for run in read_runs(words)]

    asked = [(name, *_paths_and_overrides(words)) for name, *words in arguments.row]
    for name, *_ in asked:
        if re.fullmatch(r"\w+\.[\w.]+=\S*", name) or RunFolder(name).results.is_file():
            raise UserError(f"--row takes the row's name first, as in: --row mine {name}")
    if len({name for name, *_ in asked}) < len(asked):
        raise UserError("two --row have one name")
    runs = read_runs([*arguments.runs, *(word for _, words, _ in asked for word in words)])
    known, out = {run.path.resolve(): run.path for run in runs}, arguments.out.expanduser()
    for run in runs:
        RunFolder(run.path).require_finished()
    check_replaceable(out / name for name in FILES)
    data = arguments.data + [override.partition("=")[2] for override in take("data.path=")]
    columns = _columns(runs[0], arguments, take("episode.", "eval."))
    hardware = ["device=auto", *take("device=", "precision=", "deterministic=")]
    with join_world(RunFolder(runs[0].path).settings(hardware)) as world:
        named = [NamedRow(name, paths(words), own) for name, words, own in asked]
        entries, notes = plan_entries(paths(arguments.runs), arguments.methods, named, overrides)
        labels = dict.fromkeys(entry.label for entry in entries)
        if arguments.against not in (None, *labels, *(short_name(e.settings.method.name) for e in entries)):
            raise UserError(f"--against {arguments.against} is none of {', '.join(labels)}")
        comparison = Comparison(entries, data, columns, arguments.trials)
        for note in (notes := notes + comparison.notes()):
            world.say(note)
        world.from_leader(lambda: out.mkdir(parents=True, exist_ok=True))
        cells = comparison.run(out / "scores", world)
        rows = comparison_rows(cells, runs, arguments.against)
        table = world.from_leader(lambda: write_comparison(out, rows, runs, arguments.trials, notes))
        if world.leader:
            print(table, end="", flush=True)
        world.say(f"Wrote {', '.join(FILES)} in {out}")
    if failed := [cell for cell in cells if cell.error]:
        raise UserError(f"{len(failed)} test(s) failed, first of {failed[0].entry.label}: {failed[0].error}")


def _columns(first: Run, arguments: argparse.Namespace, overrides: list[str]) -> list[Column]:
    """What is not given is as in the first run, and holds for all."""
    files = arguments.episodes
    for key, listed in (("shots", arguments.shots), ("query_dirichlet", arguments.query_dirichlet)):
        if listed and (files or any(text.startswith(f"episode.{key}=") for text in overrides)):
            flag = key.replace("_", "-")
            raise UserError(f"give either --{flag} or {'--episodes' if files else f'episode.{key}'}")
    tuning = min(first.settings.eval.val_episodes, TUNING_EPISODES)
    defaults, folder = ["eval.split=test", f"eval.val_episodes={tuning}"], RunFolder(first.path)
    columns = {}
    for path in files:
        file = read_episode_file(Path(path))
        settings = folder.settings([*defaults, *file.overrides(), *overrides])
        columns[path] = Column(settings.episode, settings.eval, file, path)
    shots = [[f"episode.shots={count}"] for count in arguments.shots] or [[]]
    queries = [
        [f"episode.query_dirichlet={None if value.lower() in ('even', 'none') else value}"]
        for value in arguments.query_dirichlet
    ] or [[]]
    for own in [] if files else (one + other for one in queries for other in shots):
        settings = folder.settings([*defaults, *own, *overrides])
        columns[settings.episode] = Column(settings.episode, settings.eval)
    return list(columns.values())


if __name__ == "__main__":
    main()
