"""From a table's rows to the settings of their runs, and from those runs to the printed table."""

from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from dist_msml.core.errors import UserError
from dist_msml.methods import resolve
from dist_msml.reporting.published import TABLES, Row
from dist_msml.reporting.runs import read_runs
from dist_msml.reporting.table import caveats, filled_columns, interval, paired_difference, to_markdown
from dist_msml.settings import Settings
from dist_msml.settings.recipes import load_settings
from dist_msml.settings.values import replace


def plan_runs(table: str, patterns: Sequence[str], overrides: Sequence[str]) -> dict[Row, Settings]:
    """The rows that match any pattern, and those that pretrain for them, in the order to run them.

    What makes a row differ from the others wins over the user's overrides.
    """
    rows = TABLES[table].rows
    for pattern in patterns:
        if not any(fnmatch(row.name, pattern) for row in rows):
            names = ", ".join(row.name for row in rows)
            raise UserError(f"no row of {table} matches {pattern!r}. Its rows are: {names}.")
    wanted = {row for row in rows if any(fnmatch(row.name, pattern) for pattern in patterns or ["*"])}
    planned = {row: resolve(load_settings(row.recipe, overrides, row.overrides)) for row in rows}
    sources = {row.backbone for row in wanted if not planned[row].pretrain.reuse}
    return {
        row: _placed(settings, row, Path(settings.run.dir or f"runs/{table}"))
        for row, settings in planned.items()
        if row in wanted or row.name in sources
    }


def _placed(settings: Settings, row: Row, parent: Path) -> Settings:
    values = {"name": row.name, "run.dir": str(parent / row.name)}
    if row.backbone and settings.pretrain.epochs and not settings.pretrain.reuse:
        values["pretrain.reuse"] = str(parent / row.backbone)
    return replace(settings, values)


def results_table(planned: dict[Row, Settings]) -> str:
    runs = {row.name: read_runs([str(settings.run.dir)])[0] for row, settings in planned.items()}
    cells = []
    for row in planned:
        run, other = runs[row.name], runs.get(row.against or "")
        cells.append(
            {
                "Run": row.name,
                "Accuracy (%)": interval(run.results["accuracy"], run.results["ci95"]),
                "Published": f"{row.published:.2f}" if row.published else "",
                "Paired difference": paired_difference(run, other) if other else "",
                "Against": str(row.against) if other else "",
                "Episodes": f"{run.results['episodes']} {run.results['split']}",
                "Notes": caveats(run),
            }
        )
    return to_markdown(filled_columns(cells))
