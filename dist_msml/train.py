"""Pretrain a backbone, meta-train it and test it. The same command resumes the run."""

import argparse

from dist_msml.core.errors import reported_errors
from dist_msml.core.process import tune_process
from dist_msml.settings.recipes import load_settings, recipe_names


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="dist-msml train",
        usage="%(prog)s [--config RECIPE_OR_FILE] [KEY=VALUE | --KEY=VALUE ...]",
        description=__doc__,
        epilog=f"Recipes: {', '.join(recipe_names())}. Example: --config msml_omniglot episode.shots=5",
        allow_abbrev=False,
    )
    parser.add_argument("--config", default="demo", help="a recipe's name or a YAML file (default: demo)")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # launchers add it
    arguments, overrides = parser.parse_known_args(argv)
    tune_process()
    with reported_errors():
        settings = load_settings(arguments.config, overrides)
        from dist_msml.training.run import train  # torch takes seconds to import: check the settings first

        train(settings)


if __name__ == "__main__":
    main()
