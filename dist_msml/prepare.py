"""Turn images into a data set to train on: WebDataset shards and a manifest."""

__lazy_modules__ = ["dist_msml.importers.importer", "dist_msml.importers.locating"]

import argparse
import math
import os
import signal
import sys
from pathlib import Path

from dist_msml.core.errors import reported_errors
from dist_msml.data import SHORTER_SIDE, SPLITS
from dist_msml.importers.benchmarks import BENCHMARKS
from dist_msml.importers.importer import Options, prepare
from dist_msml.importers.locating import names_benchmark
from dist_msml.importers.reading import Reading, add_reading_options, positive


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dist-msml prepare", description=__doc__)
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="class folders, split folders, images with lists (CSV, text, JSON), pickles, .npz, Parquet "
        "files or WebDataset shards, also in a zip or tar; or a benchmark's name, to download it",
    )
    add(
        "--out",
        required=True,
        metavar="DIR",
        help="a folder to write to, or an address such as s3://bucket/set",
    )
    add("--name", help="its name in results (default: the source's)")
    add("--overwrite", action="store_true", help="replace a different data set in DIR")

    add = parser.add_argument_group("splits").add_argument
    add("--benchmark", choices=BENCHMARKS, help="SOURCE is a copy of this: give it the published split")
    add("--seed", type=int, default=0, help="of the split by class (default: 0)")
    add(
        "--fractions",
        type=float,
        nargs=3,
        metavar=("TRAIN", "VAL", "TEST"),
        help="shares of the classes (default: 0.64 0.16 0.2, with at least 5 classes in each from 15 up)",
    )
    for split in SPLITS:
        add(
            f"--{split}-classes",
            type=Path,
            metavar="FILE",
            help=f"your own {split} classes, one on each line",
        )
    add("--split-by-class", action="store_true", help="drop the source's splits, and split by class")
    add(
        "--separate-labels",
        action="store_true",
        help="equal labels in two splits or outer folders are different classes",
    )

    add_reading_options(parser)

    add = parser.add_argument_group("classes and images").add_argument
    add(
        "--rotations",
        action=argparse.BooleanOptionalAction,
        help="make four classes of each, by 90-degree rotations (default: only where a benchmark does)",
    )
    add(
        "--shorter-side",
        type=positive,
        default=SHORTER_SIDE,
        metavar="PIXELS",
        help=f"shrink larger images to this (default: {SHORTER_SIDE})",
    )
    add("--skip-unreadable", action="store_true", help="list unreadable images and go on without them")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = build_parser()
    args = vars(parser.parse_args(argv))
    if (fractions := args["fractions"]) and not (min(fractions) >= 0 and 0 < sum(fractions) < math.inf):
        parser.error("--fractions cannot be negative, or all zero")
    sources, out = args.pop("sources"), os.path.expanduser(args.pop("out"))
    class_lists = {split: path for split in SPLITS if (path := args.pop(f"{split}_classes"))}
    own_split = class_lists or fractions or args["split_by_class"] or args["separate_labels"]
    if args["benchmark"] and own_split:
        parser.error("--benchmark gives the published split: leave out the other options for splits")
    if not args["benchmark"] and len(sources) == 1 and names_benchmark(sources[0], Path(out)):
        args["benchmark"] = sources[0]
    args["reading"] = Reading.take(args)

    # Ending by an exception, as Ctrl-C does, removes what is half made.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with reported_errors():
            print(prepare(sources, out, Options(class_lists=class_lists, **args)))
    finally:
        signal.signal(signal.SIGTERM, previous)


if __name__ == "__main__":
    main()
