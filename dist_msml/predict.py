"""Classify images and print CSV: path,label,probability."""

__lazy_modules__ = [
    "dist_msml.data.images",
    "dist_msml.importers.support",
    "dist_msml.inference.classifier",
    "dist_msml.inference.opening",
]

import argparse
import csv
import io
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from dist_msml.core.errors import UserError, reported_errors, say
from dist_msml.core.process import tune_process
from dist_msml.core.spreadsheet import label_cell, path_cell
from dist_msml.data.images import find_images
from dist_msml.importers.reading import Reading, add_reading_options
from dist_msml.importers.support import read_support
from dist_msml.inference.classifier import Classifier, check_writable, load
from dist_msml.inference.opening import device_alone, is_saved_classifier

COLUMNS = ("path", "label", "probability")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="dist-msml predict",
        usage="%(prog)s FILE IMAGE_OR_DIR... [--all] [--unknown]\n"
        "       %(prog)s RUN_DIR --support DIR IMAGE_OR_DIR... [--all] [KEY=VALUE ...]",
        description=__doc__,
        epilog="Example: birds.safetensors new/ > predictions.csv",
        allow_abbrev=False,
    )
    parser.add_argument(
        "source",
        metavar="FILE | RUN_DIR",
        help="a saved classifier; or a run's folder, a recipe or a timm model",
    )
    parser.add_argument("words", metavar="IMAGE_OR_DIR", nargs="*", help="images, or folders of them")
    parser.add_argument("--all", action="store_true", help="add a column with each class's probability")
    parser.add_argument("--unknown", action="store_true", help="leave the label empty if no class fits")
    parser.add_argument("--support", metavar="DIR", help="the labelled images, in a folder for each class")
    parser.add_argument("--save", metavar="FILE", type=Path, help="also save the adapted classifier")
    parser.add_argument(
        "--trust-code", action="store_true", help="let a saved classifier import its own method or backbone"
    )
    add_reading_options(parser)
    arguments = parser.parse_intermixed_args(argv)
    overrides = [word for word in arguments.words if re.match(r"[\w.]+=", word) and not os.path.exists(word)]
    tune_process()
    with reported_errors():
        paths = _find([word for word in arguments.words if word not in overrides])
        if not (paths or arguments.save):
            raise UserError("name the images to classify, or a folder of them")
        classifier = _classifier(arguments, overrides)
        try:
            _print(classifier, paths, arguments.all, arguments.unknown)
        except BrokenPipeError:  # `| head` has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _find(words: list[str]) -> list[str]:
    paths: list[str] = []
    for word in words:
        if not os.path.exists(word):
            raise UserError(f"there is no file or folder {word}")
        found = [str(path) for path in find_images(word)] if os.path.isdir(word) else [word]
        if not found:
            raise UserError(f"there are no images in {word}")
        paths += found
    return paths


def _classifier(arguments: argparse.Namespace, overrides: list[str]) -> "Classifier":
    source, saved = Path(arguments.source), is_saved_classifier(arguments.source)
    if saved and arguments.support:
        raise UserError(
            f"{source} is taken for a saved classifier, which has its support set and settings already. "
            "To adapt a run, give its folder."
        )
    if not (saved or arguments.support):
        raise UserError("give the labelled images with --support DIR, in a folder for each class")
    support = {} if saved else read_support(Path(arguments.support), Reading.take(vars(arguments)))
    if arguments.save:
        check_writable(arguments.save)
    if saved:
        device = device_alone(source, overrides)
        classifier = Classifier.load(source, device=device, trust_code=arguments.trust_code)
    else:
        classifier = load(arguments.source, *overrides).adapt(support)
    few, many = min(classifier.shots), max(classifier.shots)
    say(
        f"{len(classifier.classes)} classes, with {few if few == many else f'{few} to {many}'} image(s) each."
    )
    if arguments.save:
        classifier.save(arguments.save)
        say(f"Classifier: {arguments.save}")
    return classifier


def _class_columns(classes: Sequence[object]) -> list[str]:
    """A class called `label` must not hide that column from a program that reads by name."""
    names = [label_cell(str(label)) for label in classes]
    return [f"p({name})" for name in names] if set(names) & set(COLUMNS) else names


def _print(classifier: "Classifier", paths: list[str], every_class: bool, unknown: bool) -> None:
    """The readable images get their rows. The others are named, and make the command fail at the end."""
    faults: list[str] = []
    least = classifier.threshold() if unknown else -math.inf

    def unreadable(message: str) -> None:
        faults.append(message)
        say(f"error: {message}")

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    table = csv.writer(sys.stdout, lineterminator="\n")
    if paths:
        table.writerow([*COLUMNS, *_class_columns(classifier.classes) * every_class])
    for place, logits in classifier.stream(paths, unreadable):
        label, probability = classifier.likeliest(logits, least)
        numbers = [probability, *(logits.softmax(-1).tolist() if every_class else [])]
        cells = path_cell(paths[place]), "" if label is None else label_cell(str(label))
        table.writerow([*cells, *(f"{number:.4f}" for number in numbers)])
    sys.stdout.flush()
    if faults:
        raise UserError(f"{len(faults)} of {len(paths)} images could not be read, and have no row")


if __name__ == "__main__":
    main()
