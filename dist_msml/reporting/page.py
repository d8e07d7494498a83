"""Puts the table, the plots and the sample episodes into one page that loads nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from dist_msml.reporting import plots
from dist_msml.reporting.runs import Run
from dist_msml.reporting.table import NUMERIC, Table
from dist_msml.reporting.templates import template

# (title, phase, key in metrics.jsonl, label of the y axis)
TRAINING = (
    ("Pretraining loss", "pretrain", "loss", "loss"),
    ("Pretraining accuracy", "pretrain", "accuracy", "accuracy (%)"),
    ("Meta-training loss", "train", "loss", "loss"),
    ("Meta-training accuracy", "train", "accuracy", "accuracy (%)"),
    ("Validation accuracy", "val", "accuracy", "accuracy (%)"),
)
MANIFOLD = (
    ("The head's start", "train", "manifold_distance", "distance"),
    ("After the inner loop", "train", "adapted_manifold_distance", "distance"),
)


class ComparisonPage(NamedTuple):
    table: Table
    notes: list[str]
    #: What tuning chose.
    chosen: Table


def render(
    runs: Sequence[Run],
    table: Table,
    sweep: tuple[str, str] | None,
    images: bool,
    comparison: ComparisonPage | None = None,
) -> str:
    """`sweep` is the swept key and its plot."""
    painted = list(zip(plots.colours(len(runs)), runs, strict=True))
    return template("page.html").render(
        runs=painted,
        finished=[(colour, run) for colour, run in painted if run.results],
        table=table,
        numeric=NUMERIC,
        sweep=sweep,
        comparison=comparison,
        training=_metric_plots(painted, TRAINING, log_y=False),
        inner=_inner_plot(painted),
        manifold=_metric_plots(painted, MANIFOLD, log_y=True),
        samples=[(colour, run) for colour, run in painted if images and run.sample],
    )


def _metric_plots(
    runs: list[tuple[str, Run]], panels: Sequence[tuple[str, str, str, str]], log_y: bool
) -> dict[str, str]:
    figures = {}
    for title, phase, key, label in panels:
        if lines := [(colour, points) for colour, run in runs if (points := run.curve(phase, key))]:
            figures[title] = plots.curves(lines, "step", label, log_y=log_y)
    return figures


def _inner_plot(runs: list[tuple[str, Run]]) -> dict[str, str]:
    lines = [
        (colour, [(float(step), value) for step, value in by_step.items()])
        for colour, run in runs
        if (by_step := run.results.get("accuracy_by_step"))
    ]
    title = "Accuracy against inner step"
    return {title: plots.curves(lines, "inner step", "accuracy (%)", log_x=True)} if lines else {}
