"""Fit a classifier to labelled images, and print as JSON how accurate it is likely to be."""

__lazy_modules__ = ["dist_msml.importers.support", "dist_msml.inference.opening", "dist_msml.photos"]

import argparse
import json
from pathlib import Path

from dist_msml.core.errors import UserError, reported_errors, say
from dist_msml.core.process import tune_process
from dist_msml.importers.reading import Reading, add_reading_options
from dist_msml.importers.support import read_support
from dist_msml.inference.opening import is_saved_classifier
from dist_msml.photos import fit_classifier, page_beside


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="dist-msml fit",
        usage="%(prog)s PHOTOS --out FILE [--from START] [KEY=VALUE ...]",
        description=__doc__,
        epilog="Example: photos/ --out birds.safetensors",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "photos",
        metavar="PHOTOS",
        type=Path,
        help="a folder for each class, or any layout that `prepare` reads",
    )
    add("settings", metavar="KEY=VALUE", nargs="*", help="such as data.size=112 or device=cpu")
    add(
        "--out",
        metavar="FILE",
        type=Path,
        help="the classifier; its page of mistakes goes beside it (default: the classifier of --from)",
    )
    starts = (
        "a run's folder, a recipe, a timm model, or a classifier to add these images to (default: dinov2)"
    )
    add("--from", dest="start", metavar="START", default="dinov2", help=starts)
    add("--trust-code", action="store_true", help="let an earlier classifier import its own backbone")
    add_reading_options(parser)
    arguments = parser.parse_intermixed_args(argv)
    tune_process()
    with reported_errors():
        if other := [word for word in arguments.settings if "=" not in word]:
            raise UserError(
                f"{other[0]} is no KEY=VALUE. Give one folder, with a folder in it for each class."
            )
        if not (arguments.out or is_saved_classifier(arguments.start)):
            raise UserError("name the classifier with --out FILE")
        out = arguments.out or Path(arguments.start)
        classifier = fit_classifier(
            read_support(arguments.photos, Reading.take(vars(arguments))),
            out=out,
            start=arguments.start,
            settings=arguments.settings,
            trust_code=arguments.trust_code,
        )
        estimate = classifier.estimate or {}
        say(f"{len(classifier.classes)} classes, {sum(classifier.shots):,} images.")
        if estimate["interval"]:
            low, high = estimate["interval"]
            say(f"Expected accuracy: {estimate['accuracy']:.1f}% (95% interval: {low} to {high})")
        if estimate["note"]:
            say(estimate["note"])
        say(f"Classifier: {out}\nMistakes: {page_beside(out)}")
        print(json.dumps(estimate))


if __name__ == "__main__":
    main()
