"""The page's plots, as SVG. Users' text in them is drawn as it is, by the browser, in any script."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from dist_msml.reporting.sweep import Sweep, is_number

Points = list[tuple[float, float]]
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "dist-msml",  # the same runs give the same page
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "grid.color": "#e8e8e8",
    "lines.markersize": 4,
}


def colours(count: int) -> list[str]:
    if count <= 10:
        return [to_hex(matplotlib.colormaps["tab10"](index)) for index in range(count)]
    return [to_hex(matplotlib.colormaps["turbo"](0.05 + 0.9 * index / (count - 1))) for index in range(count)]


def curves(
    lines: Sequence[tuple[str, Points]],
    x: str,
    y: str,
    log_x: bool = False,
    log_y: bool = False,
    labels: Sequence[str] = (),
) -> str:
    """A line for each (colour, points)."""
    svg = io.StringIO()
    with _axes(svg, x, y, (4.6, 3.1)) as axes:
        for colour, points in lines:
            axes.plot(*zip(*points, strict=True), color=colour, marker="o" if len(points) < 25 else None)
        if labels:
            axes.legend(labels, frameon=False)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        if log_x:
            steps = {step for _, points in lines for step, _ in points}
            _log_x(axes, [step for step in steps if f"{step:g}".rstrip("0") in ("1", "2", "5")])
        heights = [value for _, points in lines for _, value in points if value > 0]
        if log_y and heights and max(heights) > 30 * min(heights):
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_locator(NullLocator())
    return svg.getvalue()


def swept(sweep: Sweep) -> str:
    """Each run's accuracy with its interval, and a line through the means of runs that differ by seed."""
    values = [value for line in sweep.lines.values() for value, _ in line]
    numeric = all(map(is_number, values))
    names = list(dict.fromkeys([*map(str, sorted(filter(is_number, values))), *map(str, values)]))
    svg, handles = io.StringIO(), list[Any]()
    legend = len(sweep.lines) > 1
    with _axes(svg, sweep.axis, "accuracy (%)", (7.5, 3.6 + 0.25 * len(sweep.lines) * legend)) as axes:
        for index, (colour, line) in enumerate(
            zip(colours(len(sweep.lines)), sweep.lines.values(), strict=True)
        ):
            aside = 0.3 * ((index + 0.5) / len(sweep.lines) - 0.5)
            places = [value if numeric else names.index(str(value)) + aside for value, _ in line]
            heights, errors = ([run.results[key] for _, run in line] for key in ("accuracy", "ci95"))
            handles.append(axes.errorbar(places, heights, errors, fmt="o", color=colour, capsize=3))
            if numeric:
                distinct = sorted(set(places))
                means = [fmean(h for p, h in zip(places, heights, strict=True) if p == at) for at in distinct]
                axes.plot(distinct, means, color=colour)
        if not numeric:
            axes.set_xticks(
                range(len(names)), [textwrap.fill(name, max(8, 80 // len(names))) for name in names]
            )
            axes.set_xlim(-0.5, len(names) - 0.5)
        elif min(values) > 0 and max(values) >= 50 * min(values):
            _log_x(axes, list(set(values)))
        elif all(isinstance(value, int) for value in values):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if legend:
            labels = [textwrap.fill(label, 90) for label in sweep.lines]
            axes.figure.legend(handles, labels, loc="outside lower center", frameon=False)
    return svg.getvalue()


def _log_x(axes: Axes, ticks: list[float]) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    if len(ticks) <= 10:
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])


@contextmanager
def _axes(svg: io.StringIO, x: str, y: str, size: tuple[float, float]) -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure(size, layout="constrained")
        yield figure.add_subplot(xlabel=x, ylabel=y)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
