"""Score a finished run again, with other shots, data or episode counts, and print the result as JSON."""

__lazy_modules__ = [
    "dist_msml.core.world",
    "dist_msml.evaluation.results",
    "dist_msml.runs.folder",
    "dist_msml.runs.trained",
]

import argparse
import json

from dist_msml.core.errors import reported_errors
from dist_msml.core.process import tune_process
from dist_msml.core.world import join_world
from dist_msml.evaluation.results import score_again
from dist_msml.runs.folder import RunFolder
from dist_msml.runs.trained import load_trained


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="dist-msml evaluate",
        usage="%(prog)s RUN_DIR [KEY=VALUE ...]",
        description=__doc__,
        epilog="Example: runs/mine episode.shots=5 eval.episodes=10000",
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN_DIR")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # launchers add it
    arguments, overrides = parser.parse_known_args(argv)
    overrides = ["device=auto", *overrides]  # the run may have been trained on another machine
    tune_process()
    with reported_errors():
        settings = RunFolder(arguments.run).settings(overrides)
        with join_world(settings) as world:
            results = score_again(load_trained(arguments.run, overrides), world)
            if world.leader:
                print(json.dumps(results))


if __name__ == "__main__":
    main()
