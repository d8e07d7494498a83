"""The pickles and NumPy archives in which the few-shot benchmarks are passed around."""

import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dist_msml.core.errors import UserError, some
from dist_msml.core.folders import suffix
from dist_msml.data.blobs import Blob, Spool
from dist_msml.importers.found import Found, sets_of, with_splits
from dist_msml.importers.pickles import as_text, load_pickle, unwrap
from dist_msml.importers.tree import ARRAY_SUFFIXES, BARE_PICKLES, Files, damaged

IMAGES_APART = re.compile(r"images(_png)?\.(npz|pkl)$")
"""A file of images, whose labels are in `<split>_labels.pkl`."""


def is_array_file(blob: Blob) -> bool:
    return suffix(blob.name) in ARRAY_SUFFIXES or os.path.basename(blob.name) in BARE_PICKLES


def read_arrays(files: Files, spool: Spool) -> Found:
    found = Found("pickles or NumPy archives")
    blobs = {blob.name: blob for folder in files.values() for blob in folder}
    beside = {name: other for name in blobs if (other := _companion(name)) in blobs and other != name}
    origins = sets_of(blobs)
    for blob, split in with_splits(files):
        found.read.append(blob)
        if blob.name in beside.values():
            continue
        if re.search(r"train_phase_(val|test)[^/]*$", blob.name):
            found.notes.append(f"Left out {blob.name}: it holds further images of the training classes.")
            continue
        if blob.name.endswith("images.npz") and blob.name.removesuffix(".npz") + "_png.pkl" in blobs:
            continue  # The same images, unpacked.
        try:
            fields = _fields(blob)
            if blob.name in beside:
                fields |= _fields(blobs[beside[blob.name]], "labels")
            # tieredImageNet's archives were written with OpenCV.
            reverse = blob.name in beside and suffix(blob.name) == ".npz"
            if reverse:
                found.notes.append(f"Read {blob.name} as blue, green, red, as tieredImageNet is stored.")
            for label, row, image in _labelled_rows(fields, blob.name):
                name = f"{blob.name}[{row}]"
                found.add(split, label, [_spooled(image, name, spool, reverse)], origins[blob.name])
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise UserError(f"{blob.name} does not hold images and labels as expected ({error})") from None
    return found


def _companion(name: str) -> str:
    """The file that holds the labels, or their names, for the images in `name`."""
    if os.path.basename(name) in BARE_PICKLES:
        return os.path.join(os.path.dirname(name), "meta")
    return IMAGES_APART.sub("labels.pkl", name)


def _fields(blob: Blob, bare: str = "images") -> dict[str, Any]:
    """What a file holds, by name. A bare list or array is called `bare`."""
    if suffix(blob.name) == ".npz":
        try:
            with open(blob.path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise damaged(blob, "a NumPy archive", error) from None
    content = unwrap(load_pickle(blob))
    if isinstance(content, dict):
        return {as_text(key): unwrap(value) for key, value in content.items()}
    if bare == "labels" or IMAGES_APART.search(blob.name):
        return {bare: content}
    raise UserError(f"{blob.name} holds {type(content).__name__}; a data set has images and labels")


def _labelled_rows(fields: dict[str, Any], name: str) -> Iterator[tuple[str, int, Any]]:
    def first(*keys: str) -> Any:
        return next((fields[key] for key in keys if key in fields), None)

    images = first("image_data", "data", "images", "features", "x", "X")
    labels = first("label_specific", "fine_labels", "labels", "targets", "y")
    if images is not None and "class_dict" in fields:  # Ren et al.; learn2learn.
        rows = [(as_text(c), int(row)) for c, rows in fields["class_dict"].items() for row in unwrap(rows)]
    elif images is not None and labels is not None:
        names = {as_text(label): as_text(name) for name, label in fields.get("catname2label", {}).items()}
        listed = first("label_specific_str", "fine_label_names")
        names |= distinct_names(map(as_text, [] if listed is None else listed))
        rows = [(names.get(as_text(label), as_text(label)), row) for row, label in enumerate(labels)]
    else:
        raise UserError(
            f"{name} holds {some(fields) or 'nothing'}; a data set has image_data and class_dict, or images "
            "and labels. <split>_images.npz takes its labels from <split>_labels.pkl."
        )
    if "fine_labels" in fields and np.ndim(images) == 2:  # CIFAR: three planes in a row.
        images = images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    if sorted(row for _, row in rows) != list(range(len(images))):
        raise UserError(
            f"{name} has {len(images):,} images, and its {len(rows):,} labels do not match them one to one"
        )
    for label, row in rows:
        yield label, row, unwrap(images[row])


def _spooled(image: Any, name: str, spool: Spool, reverse: bool) -> Blob:
    if isinstance(image, bytes):
        return spool.add(name, image)
    if image.dtype == np.uint8 and image.shape[1:] in ((), (1,)):  # The bytes of a file.
        return spool.add(name, image.tobytes())
    return spool.add_pixels(name, image[..., ::-1] if reverse and image.ndim == 3 else image)


def distinct_names(names: Iterable[str]) -> dict[str, str]:
    """Names by number. ImageNet has two classes called "crane": they get their numbers, and stay two."""
    names = list(names)
    counts = Counter(names)
    return {str(i): name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names)}
