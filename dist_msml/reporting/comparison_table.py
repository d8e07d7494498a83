"""The rows of a comparison as a table for people, with its notes, and as CSV for programs."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from dist_msml.core.spreadsheet import label_cell
from dist_msml.evaluation.comparison import Cell, Column
from dist_msml.evaluation.interval import ci95
from dist_msml.reporting.comparison import Outcome, Row
from dist_msml.reporting.files import write_signed
from dist_msml.reporting.page import ComparisonPage, render
from dist_msml.reporting.runs import Run
from dist_msml.reporting.table import Table, interval, markdown_list, tabulate, to_latex, to_markdown

FILES = ("table.csv", "table.md", "table.tex", "report.html")
CSV_FIELDS = (
    *("data", "method", "runs", "transductive", "untrained", "ways", "shots", "accuracy", "ci95"),
    *("seeds", "seed_sd", "difference", "difference_ci95", "against", "published", "published_backbone"),
    *("split", "episodes", "queries", "query_dirichlet", "episode_seed", "episodes_hash", "data_hash"),
    *("tuned_on", "trials", "val_accuracy", "settings", "outside_data", "error"),
)


def write_comparison(
    out: Path, rows: Sequence[Row], runs: Sequence[Run], budget: int, notes: list[str]
) -> str:
    """Write FILES, and return the Markdown."""
    table, notes = tabulate_comparison(rows), comparison_notes(rows, budget) + notes
    numeric = table[0][2:]
    markdown = f"{to_markdown(table, numeric)}\n{markdown_list(notes)}"
    page = render(runs, tabulate(runs), None, False, ComparisonPage(table, notes, chosen_settings(rows)))
    texts = (to_csv(rows), markdown, to_latex(table, numeric, notes), page)
    write_signed({out / name: text for name, text in zip(FILES, texts, strict=True)})
    return markdown


def tabulate_comparison(rows: Sequence[Row]) -> Table:
    """A row of one cell heads each section's inductive rows, and another its transductive ones."""
    header = ["Method", "Run"]
    for column in rows[0].outcomes:
        header += [column.title, "Seed s.d.", "Difference", "Published"]
    lines = {
        row: [
            row.title,
            row.run_names,
            *(text for outcome in row.outcomes.values() for text in _texts(outcome)),
        ]
        for row in rows
    }
    kept = [at for at in range(len(header)) if any(line[at] for line in lines.values())]
    table = [[header[at] for at in kept]]
    for (name, kind), section in groupby(rows, lambda row: (row.section, row.kind)):
        table += [[f"{name}: {kind}"], *([lines[row][at] for at in kept] for row in section)]
    return table


def _metrics(outcome: Outcome) -> dict[str, float]:
    metrics: dict[str, float] = {}
    if (by_seed := outcome.by_seed) is not None:
        metrics |= {"accuracy": float(by_seed.mean()), "ci95": ci95(by_seed.mean(0))}
        if len(by_seed) > 1:
            metrics["seed_sd"] = float(by_seed.mean(1).std(ddof=1))
    if outcome.gains is not None:
        metrics |= {"difference": float(outcome.gains.mean()), "difference_ci95": ci95(outcome.gains)}
    return metrics


def _texts(outcome: Outcome) -> list[str]:
    metrics, paper = _metrics(outcome), outcome.published
    return [
        interval(metrics["accuracy"], metrics["ci95"]) if "accuracy" in metrics else "failed",
        f"{metrics['seed_sd']:.2f}" if "seed_sd" in metrics else "",
        interval(metrics["difference"], metrics["difference_ci95"], "+") if "difference" in metrics else "",
        f"{paper.accuracy:.1f} ({paper.backbone})" if paper else "",
    ]


def comparison_notes(rows: Sequence[Row], budget: int) -> list[str]:
    return list(dict.fromkeys([*_legend(rows, budget), *(note for row in rows for note in _caveats(row))]))


def _legend(rows: Sequence[Row], budget: int) -> Iterator[str]:
    for column in rows[0].outcomes:
        shape, which = column.shape, column.which
        yield (
            f"Accuracy is in percent, over the same {which.episodes} {which.split} episodes of "
            f"{shape.ways * shape.queries} queries. ± is half the 95% interval over episodes."
        )
    for row in rows:
        if other := row.against:
            yield f"Differences are paired by episode, against {other.title} on {other.run_names}."
    if any(len(row.runs) > 1 for row in rows):
        yield "A row of several runs is their mean, and Seed s.d. is the standard deviation between them."
    for row in rows:
        for cell in row.cells:
            if cell.tuned_on:
                which = cell.column.which
                yield (
                    f"Settings for {row.data} were chosen among at most {budget} trials for each method, on "
                    f"{which.val_episodes} episodes of the validation classes of {cell.tuned_on.name}."
                    + " Those are the classes of this table, which flatters it."
                    * (which.split == "val")
                )
    if any(outcome.published for row in rows for outcome in row.outcomes.values()):
        yield "Published accuracies are on the backbone named with them, so they are no paired comparison."


def _caveats(row: Row) -> Iterator[str]:
    for run in row.runs:
        if run.results["data_hash"] != row.cells[0].dataset.data_hash:
            yield f"{run.name} was trained on {run.results['data']}, another data set than {row.data}."
        if source := run.results.get("outside_data"):
            yield f"The backbone of {run.name} was trained on outside data: {source}."
        if run.settings.train.steps and run.results.get("step") == 0:
            yield f"Validation chose the weights of {run.name} from before its first meta-training step."
    for cell in row.cells:
        where = f"{row.method} on {cell.entry.run}, {row.section}, {cell.column.title}"
        if cell.dataset.synthetic:
            yield f"{row.data} is synthetic data."
        if capped := cell.score and cell.score.facts.get("capped_episodes"):
            yield (
                f"In {capped} of the {cell.column.title} episodes of {row.data}, a class was too small for "
                "its share of the queries, so they are more even than that distribution gives."
            )
        if failed := cell.failed_trials:
            yield f"{len(failed)} trial(s) of {row.method} on {cell.entry.run} failed: {failed[0]}"
        if cell.error:
            yield f"The test failed for {where}: {cell.error}"


def chosen_settings(rows: Sequence[Row]) -> Table:
    """What tuning changed, seed by seed."""
    lines = [
        [row.title, run.name, row.section, column.title, str(cell.trials), _overrides(cell) or "unchanged"]
        for row in rows
        for column, outcome in row.outcomes.items()
        for run, cell in zip(row.runs, outcome.cells, strict=False)
        if cell.trials
    ]
    return [["Method", "Run", "Data", "Task", "Trials", "Chosen settings"], *lines]


def _overrides(cell: Cell) -> str:
    return " ".join(f"{key}={value}" for key, value in cell.chosen.items())


def to_csv(rows: Sequence[Row]) -> str:
    """A line for each row and column of the table."""
    file = io.StringIO()
    writer = csv.DictWriter(file, CSV_FIELDS, extrasaction="ignore")
    writer.writeheader()
    for row in rows:
        for column, outcome in row.outcomes.items():
            line = _line(row, column, outcome) | {key: round(v, 4) for key, v in _metrics(outcome).items()}
            writer.writerow({key: label_cell(v) if isinstance(v, str) else v for key, v in line.items()})
    return file.getvalue()


def _line(row: Row, column: Column, outcome: Outcome) -> dict[str, Any]:
    first, paper = outcome.cells[0], outcome.published
    validated = [cell.val_accuracy for cell in outcome.cells if cell.val_accuracy is not None]
    return {
        "data": row.data,
        "method": row.method,
        "runs": row.run_names,
        "transductive": row.kind == "transductive",
        "untrained": first.entry.untrained,
        **column.shape.model_dump(),
        "seeds": len(outcome.cells),
        "against": row.against and f"{row.against.method} on {row.against.run_names}",
        "published": paper and paper.accuracy,
        "published_backbone": paper and paper.backbone,
        "split": column.which.split,
        "episodes": column.which.episodes,
        **(first.score.facts if first.score else {}),
        "data_hash": first.dataset.data_hash,
        "tuned_on": first.tuned_on and first.tuned_on.name,
        "trials": first.trials,
        "val_accuracy": round(sum(validated) / len(validated), 4) if validated else None,
        "settings": "; ".join(map(_overrides, outcome.cells)) if any(c.chosen for c in outcome.cells) else "",
        "outside_data": row.runs[0].results.get("outside_data"),
        "error": next((cell.error for cell in outcome.cells if cell.error), None),
    }
