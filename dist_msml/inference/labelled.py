"""Labelled images in the forms that the Python API takes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from dist_msml.core.errors import UserError, some
from dist_msml.importers.support import read_with_options
from dist_msml.inference.inputs import Picture, as_list

Label = str | int
#: A folder or other source that `prepare` reads, {label: images}, or images whose labels are given apart.
Labelled = str | Path | Mapping[Label, Iterable[Picture]] | Iterable[Picture]


def by_class(
    support: Picture, labels: Iterable[Label] | None, options: str | Sequence[str] = ()
) -> dict[Label, list[Picture]]:
    if isinstance(support, str | os.PathLike) and labels is None:
        support = read_with_options(Path(support).expanduser(), options)
    elif options:
        raise UserError("options say how to read a folder, and these images have their labels")
    if labels is not None:
        images, names = as_list(support), list(labels)
        if len(images) != len(names):
            raise UserError(f"there are {len(images)} images and {len(names)} labels")
        groups = [(label, [image]) for label, image in zip(names, images, strict=True)]
    elif isinstance(support, Mapping):
        groups = [(label, as_list(images)) for label, images in support.items()]
    else:
        raise UserError("give a label for each image, a mapping from labels to images, or a folder")
    classes: dict[Label, list[Picture]] = {}
    for label, images in groups:
        label = label.item() if isinstance(label, np.generic | Tensor) else label
        if not isinstance(label, str | int):
            raise UserError(f"a label is text or an integer, not {label!r}")
        classes.setdefault(label, []).extend(images)
    if empty := [repr(label) for label, images in classes.items() if not images]:
        raise UserError(f"there are no images of {some(empty)}: every class needs at least one")
    return classes


def flattened(classes: dict[Label, list[Picture]]) -> tuple[list[Picture], np.ndarray]:
    """All the images, class by class, and how many each class has."""
    pictures = [picture for images in classes.values() for picture in images]
    return pictures, np.array([len(images) for images in classes.values()])


def require_two(classes: Sequence[Label]) -> None:
    if len(classes) < 2:
        raise UserError(f"a classifier needs at least 2 classes; found {some(map(repr, classes)) or 'none'}")


def refuse(faults: list[str]) -> None:
    if faults:
        raise UserError(some(dict.fromkeys(faults), 20, "\n"))
