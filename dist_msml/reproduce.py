"""Make the runs that a table of results still lacks, and print it beside the published results."""

__lazy_modules__ = ["dist_msml.core.world", "dist_msml.reporting.reproduction", "dist_msml.training.run"]

import argparse

from dist_msml.core.errors import reported_errors
from dist_msml.core.process import accept_local_rank, tune_process
from dist_msml.core.world import join_world
from dist_msml.reporting.published import TABLES
from dist_msml.reporting.reproduction import plan_runs, results_table
from dist_msml.training.run import train


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="dist-msml reproduce",
        usage="%(prog)s TABLE [--only PATTERN] [KEY=VALUE ...]",
        description=__doc__,
        epilog="tables:\n"
        + "".join(f"  {name:14}{table.summary}\n" for name, table in TABLES.items())
        + "\nSettings apply to every row. The runs are kept in runs/TABLE, or in the run.dir given.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("table", metavar="TABLE", choices=TABLES)
    parser.add_argument(
        "--only",
        metavar="PATTERN",
        action="append",
        default=[],
        help="rows such as '*-1shot'; may be repeated",
    )
    accept_local_rank(parser)
    arguments, overrides = parser.parse_known_args(argv)
    tune_process()
    with reported_errors():
        planned = plan_runs(arguments.table, arguments.only, overrides)
        with join_world(next(iter(planned.values()))) as world:
            for number, (row, settings) in enumerate(planned.items(), start=1):
                world.say(f"Row {number} of {len(planned)}: {row.name}")
                train(settings)
            if world.leader:
                print(results_table(planned), end="")


if __name__ == "__main__":
    main()
