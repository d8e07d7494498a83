"""The options that choose between readings of a source. Every command that reads labelled images has them."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Reading:
    class_level: int | None = None
    image_column: str | None = None
    label_column: str | None = None
    ignore: Sequence[str] = ()
    keep: Sequence[str] = ()
    sets: str | None = None
    benchmark: str | None = None

    @classmethod
    def take(cls, arguments: dict[str, Any]) -> "Reading":
        """Remove its options from parsed arguments."""
        return cls(**{f.name: arguments.pop(f.name) for f in fields(cls) if f.name in arguments})


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the labels").add_argument
    add("--class-level", type=positive, metavar="N", help="in nested folders, level N (from 1) is the class")
    where = "in a list, a Parquet file or a shard's samples"
    add("--image-column", metavar="NAME", help=f"what holds the image, {where}")
    add("--label-column", metavar="NAME", help=f"what holds the label, {where}")
    repeated: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME"}
    add("--ignore", **repeated, help="leave out a file, folder or label of this name, or files like '*.csv'")
    add(
        "--keep",
        **repeated,
        help="this folder or label is a class, though it looks like a mark of unlabelled images",
    )
    add(
        "--sets",
        choices=("separate", "join"),
        help="whether equal labels in several data sets are different classes, or one",
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
