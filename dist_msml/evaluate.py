"""Score a finished run again, with other shots, data or episode counts, and print the result as JSON."""

__lazy_modules__ = ["dist_msml.api"]

import argparse
import json

from dist_msml.api import score
from dist_msml.core.errors import reported_errors
from dist_msml.core.process import accept_local_rank, launched_rank, tune_process


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="dist-msml evaluate",
        usage="%(prog)s RUN_DIR [--episodes FILE] [--save-episodes FILE] [KEY=VALUE ...]",
        description=__doc__,
        epilog="Example: runs/mine episode.shots=5 eval.episodes=10000",
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN_DIR")
    parser.add_argument("--episodes", metavar="FILE", help="score the episodes of this file")
    parser.add_argument("--save-episodes", metavar="FILE", help="write the scored episodes to this file")
    accept_local_rank(parser)
    arguments, overrides = parser.parse_known_args(argv)
    tune_process()
    with reported_errors():
        result = score(
            arguments.run, *overrides, episodes=arguments.episodes, save_episodes=arguments.save_episodes
        )
        if launched_rank() == 0:
            print(json.dumps(vars(result)))


if __name__ == "__main__":
    main()
