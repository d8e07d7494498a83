"""Compare runs in one self-contained HTML page, and write its table as Markdown and LaTeX."""

__lazy_modules__ = [
    "dist_msml.reporting.page",
    "dist_msml.reporting.plots",
    "dist_msml.reporting.runs",
    "dist_msml.reporting.sweep",
    "dist_msml.reporting.table",
]

import argparse
from collections.abc import Sequence
from pathlib import Path

from dist_msml.core.errors import UserError, reported_errors, say
from dist_msml.reporting.files import write_signed
from dist_msml.reporting.page import render
from dist_msml.reporting.plots import swept
from dist_msml.reporting.runs import read_runs
from dist_msml.reporting.sweep import find_sweep
from dist_msml.reporting.table import tabulate, to_latex, to_markdown


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="dist-msml report",
        description=__doc__,
        epilog="Paired differences are against the first run that met the same episodes.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, or a folder of runs")
    parser.add_argument(
        "--out", metavar="FILE", type=Path, default="report.html", help="the page (default: report.html)"
    )
    parser.add_argument(
        "--against", metavar="KEY", help="the setting to plot against (default: the swept one)"
    )
    parser.add_argument("--no-images", action="store_true", help="leave out the sample episodes' images")
    arguments = parser.parse_intermixed_args(argv)
    with reported_errors():
        written = write_report(arguments.runs, arguments.out, arguments.against, not arguments.no_images)
        say(f"Wrote {', '.join(map(str, written))}")


def write_report(
    folders: Sequence[str | Path], out: Path, against: str | None = None, images: bool = True
) -> list[Path]:
    """Write the page to `out`, and beside it the table (.md, .tex) and any sweep's plot (.svg)."""
    page = out / "report.html" if out.is_dir() else out
    if page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out}: name the page, ending in .html; the tables are written beside it")
    runs = read_runs(folders)
    sweep = find_sweep(runs, against)
    table = tabulate(runs, sweep.key if sweep else None)

    plot = (sweep.key, swept(sweep)) if sweep else None
    texts = {
        page: render(runs, table, plot, images),
        page.with_suffix(".md"): to_markdown(table),
        page.with_suffix(".tex"): to_latex(table),
    }
    if plot:
        texts[page.with_suffix(".svg")] = plot[1]
    write_signed(texts)
    for run in runs:
        for note in run.notes:
            say(f"{run.name}: {note}")
    return list(texts)


if __name__ == "__main__":
    main()
