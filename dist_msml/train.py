"""Pretrain a backbone, meta-train it and test it. The same command resumes the run."""

__lazy_modules__ = ["dist_msml.data.dataset", "dist_msml.training.run"]

import argparse
import textwrap

from dist_msml.core.errors import reported_errors, say
from dist_msml.core.process import accept_local_rank, launched_rank, tune_process
from dist_msml.data.dataset import open_dataset
from dist_msml.runs.receipt import Receipt
from dist_msml.settings import Settings
from dist_msml.settings.recipes import load_settings, recipe_names
from dist_msml.settings.reference import as_text, keys_of
from dist_msml.training.run import closing_words, train_in_folder


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="dist-msml train",
        usage="%(prog)s [--config RECIPE_OR_FILE] [KEY=VALUE | --KEY=VALUE ...]",
        description=__doc__,
        epilog="\n\n".join(
            [
                f"keys, with their defaults:\n{as_text(keys_of())}",
                "`dist-msml keys METHOD` lists a method's own keys.",
                textwrap.fill(f"Recipes: {', '.join(recipe_names())}.", 100),
                "Example: --config msml_omniglot episode.shots=5",
            ]
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config", help="a recipe's name or a YAML file (default: demo, or photos with data of your own)"
    )
    accept_local_rank(parser)
    arguments, overrides = parser.parse_known_args(argv)
    tune_process()
    with reported_errors():
        settings = load_settings(arguments.config, overrides) if arguments.config else _default(overrides)
        receipt = Receipt(settings)
        if message := receipt.read():
            return say(message)
        results, folder = train_in_folder(settings)  # only now is torch imported, which takes seconds
        receipt.write(folder.path, closing_words(results, folder, already=True))


def _default(overrides: list[str]) -> Settings:
    """The demo sees 28 grey pixels. That suits glyphs, and no photo."""
    settings = load_settings("demo", overrides)
    if (path := settings.data.path) in (None, "synthetic") or open_dataset(path).name == "omniglot":
        return settings
    if launched_rank() == 0:
        say("Taking the `photos` recipe. --config dinov2 is more accurate, and --config demo is for glyphs.")
    return load_settings("photos", overrides)


if __name__ == "__main__":
    main()
