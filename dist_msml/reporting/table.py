"""The table of runs, as plain cells, and those cells as Markdown and LaTeX."""

import re
from collections.abc import Sequence
from typing import Any

from dist_msml.evaluation.interval import ci95
from dist_msml.reporting.runs import Run, varying_keys
from dist_msml.settings.values import to_values

Table = list[list[str]]  # the first row is the header, and a row of one cell is a heading
NUMERIC = ("Episodes", "Accuracy (%)", "Published", "Paired difference", "Gain over cosine")
SHOWN = ("method.name", "model.backbone", "episode.ways", "episode.shots", "eval.episodes", "eval.split")
MOST_SETTINGS = 3  # columns for the other settings that vary
LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
    # After the \\ that ends a row, these two would be read as part of it.
    **{"[": "{[}", "*": "{*}"},
}


def tabulate(runs: Sequence[Run], swept: str | None = None) -> Table:
    """A row for each run."""
    references: dict[tuple[Any, ...], Run] = {}
    for run in runs:
        if run.episodes is not None:
            references.setdefault(run.episode_key, run)
    keys = [key for key in varying_keys(runs) if key not in SHOWN]
    keys = keys if len(keys) <= MOST_SETTINGS else [key for key in keys if key == swept]
    return filled_columns([_row(run, keys, references) for run in runs])


def filled_columns(rows: Sequence[dict[str, str]]) -> Table:
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return [header, *([row[name] for name in header] for row in rows)]


def interval(mean: float, half_width: float, sign: str = "") -> str:
    return f"{mean:{sign}.2f} ± {half_width:.2f}"


def paired_difference(run: Run, reference: Run) -> str:
    """Of two runs that met the same episodes, over those that both have."""
    if run.episodes is None or reference.episodes is None:
        return ""
    shared = min(len(run.episodes), len(reference.episodes))
    gains = run.episodes[:shared] - reference.episodes[:shared]
    return interval(gains.mean(), ci95(gains), "+")


def caveats(run: Run) -> str:
    notes = {
        "unfinished": not run.results,
        "transductive": run.results.get("transductive"),
        "uneven queries": run.settings.episode.query_dirichlet,
        "outside data": run.results.get("outside_data"),
        "synthetic data": run.results.get("synthetic"),
    }
    return ", ".join(note for note, holds in notes.items() if holds)


def _row(run: Run, keys: list[str], references: dict[tuple[Any, ...], Run]) -> dict[str, str]:
    settings, results = run.settings, run.results
    cosine = results.get("cosine_baseline")
    difference = against = ""
    if run.episodes is not None and (reference := references[run.episode_key]) is not run:
        assert reference.episodes is not None
        counts = {len(run.episodes), len(reference.episodes)}
        difference = paired_difference(run, reference)
        against = reference.name + (f" (first {min(counts)} episodes)" if len(counts) > 1 else "")
    return {
        "Run": run.name,
        "Method": settings.method.name,
        "Backbone": settings.model.backbone,
        "Code": (results.get("code_hash") or "")[:6],
        "Data": f"{results['data']}, {results['split']} ({results['data_hash'][:6]})" if results else "",
        "Task": f"{settings.episode.ways}-way {settings.episode.shots}-shot",
        **{key: str(to_values(settings).get(key)) for key in keys},
        "Episodes": str(results.get("episodes", "")),
        "Accuracy (%)": interval(results["accuracy"], results["ci95"]) if results else "",
        "Paired difference": difference,
        "Against": against,
        "Gain over cosine": interval(cosine["gain"], cosine["gain_ci95"], "+") if cosine else "",
        "Notes": caveats(run),
    }


def to_markdown(table: Table, numeric: Sequence[str] = NUMERIC) -> str:
    header, *rows = ([_markdown(cell) for cell in row] for row in table)
    rule = ["---:" if name in numeric else "---" for name in table[0]]
    rows = [[f"**{row[0]}**", *[""] * (len(header) - 1)] if len(row) < len(header) else row for row in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def markdown_list(notes: Sequence[str]) -> str:
    return "".join(f"- {_markdown(note)}\n" for note in notes)


def to_latex(table: Table, numeric: Sequence[str] = NUMERIC, notes: Sequence[str] = ()) -> str:
    """It needs no package. The notes become comments."""
    width = len(table[0])

    def line(row: list[str]) -> str:
        if len(row) < width:
            return rf"\multicolumn{{{width}}}{{l}}{{\textbf{{{_latex(row[0])}}}}} \\"
        return " & ".join(map(_latex, row)) + r" \\"

    header, *rows = map(line, table)
    columns = "".join("r" if name in numeric else "l" for name in table[0])
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", *(f"% {_latex(note)}" for note in notes), ""])


def _markdown(text: str) -> str:
    # An underscore inside a word marks nothing, and run names are full of them.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    plain = " ".join(text.split()).translate(str.maketrans(LATEX))
    return re.sub(r"^-(?=\d)", "$-$", re.sub(r"-(?=-)", "-{}", plain))
