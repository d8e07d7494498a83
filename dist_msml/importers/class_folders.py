"""Layouts in which a folder names the class: plain, under split folders, and Omniglot's."""

import os
import re
from collections import defaultdict

from dist_msml.core.errors import UserError
from dist_msml.importers.found import SPLIT_NAMES, Found, shared_depth, split_in
from dist_msml.importers.tree import Files, Folder

OMNIGLOT_CHARACTERS = 1623
OMNIGLOT_VAL = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
OMNIGLOT_TEST = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}


def read_omniglot(images: Files) -> Found | None:
    """`<Alphabet>/characterNN/*.png`, under the split of Vinyals et al., with four rotations."""
    characters = [f for f in images if len(f) > 1 and re.fullmatch(r"character\d\d", f[-1])]
    if 2 * len(characters) < len(images) or all(_vinyals_split(*f[-2:]) == "train" for f in characters):
        return None
    found = Found("Omniglot, with the Vinyals split", name="omniglot", rotations=4)
    for folder in characters:
        drawings = found.images(_vinyals_split(*folder[-2:]), "/".join(folder[-2:]))
        # The official "small" zips repeat drawings of images_background.
        known = {os.path.basename(blob.name) for blob in drawings}
        drawings.extend(blob for blob in images[folder] if os.path.basename(blob.name) not in known)
    if len(found.classes) != OMNIGLOT_CHARACTERS:
        found.notes.append(
            f"These are {len(found.classes):,} of Omniglot's {OMNIGLOT_CHARACTERS:,} characters. "
            "Published results use both images_background and images_evaluation."
        )
    return found


def read_split_folders(images: Files, class_level: int | None) -> Found | None:
    """`<split>/<class>/*`, or `<class>/<split>/*`, where there are at least two splits."""
    depth = shared_depth(images)
    inverted = all(len(f) > depth + 1 and f[-1].lower() in SPLIT_NAMES for f in images)
    splits: dict[str, Files] = defaultdict(lambda: defaultdict(list))
    parents, unlabelled, plainly_named = set(), set(), False
    for folder, blobs in images.items():
        parts = (folder[-1], *folder[depth:-1]) if inverted else folder[depth:]
        at = next((i for i, part in enumerate(parts) if split_in(part)), None)
        if at is None or not (split := split_in(parts[at])):
            continue
        inner = parts[at + 1 :]
        if len(inner) > 1 and SPLIT_NAMES.get(inner[0].lower()) == split:  # mini_train.zip holding train/.
            inner = inner[1:]
        if inner:
            splits[split][inner] += blobs
            parents.add(parts[:at])
            plainly_named |= parts[at].lower() in SPLIT_NAMES
        elif parts[at].lower() in SPLIT_NAMES:  # Either a test folder without labels, or a class of trains.
            unlabelled.add((parts[:at], split))
    if len({*splits, *(split for parent, split in unlabelled if parent in parents)}) < 2:
        return None
    if not plainly_named and 2 * sum(map(len, splits.values())) < len(images):  # `bullet train`, `test tube`.
        return None
    found = Found("split folders of class folders")
    for split, folders in splits.items():
        _add_classes(found, split, _unwrapped(folders), class_level)
    return found


def read_class_folders(images: Files, class_level: int | None) -> Found:
    """`<class>/*`, possibly nested. Classes of one name in several sources are one class."""
    sources: dict[Folder, Files] = defaultdict(dict)
    for folder, blobs in images.items():
        sources[folder[:1]][folder] = blobs
    found = Found("class folders")
    for folders in sources.values():
        _add_classes(found, None, _unwrapped(folders), class_level)
    return found


def _unwrapped(folders: Files) -> Files:
    """Drop the outer folders that hold every class, and any image lying loose beside the classes."""
    depth = shared_depth(folders)
    if len(folders) == 1:
        return {folder[-1:]: blobs for folder, blobs in folders.items() if folder}
    return {folder[depth:]: blobs for folder, blobs in folders.items() if folder[depth:]}


def _add_classes(found: Found, split: str | None, folders: Files, class_level: int | None) -> None:
    if not class_level:
        _check_no_hidden_splits(folders)
    for folder, blobs in folders.items():
        if class_level:
            if len(folder) >= class_level:
                found.images(split, folder[class_level - 1]).extend(blobs)
            continue
        for level in range(1, len(folder)):
            if folder[:level] in folders:
                raise UserError(
                    f"'{'/'.join(folder[:level])}' holds images, and so does '{'/'.join(folder)}' inside it. "
                    f"Say which is the class: --class-level {level} for the outer folder, "
                    f"or --class-level {len(folder)} for the inner one."
                )
        found.images(split, "/".join(folder)).extend(blobs)
        if len(folder) > 1 and not found.notes:
            found.notes.append(
                f"Each innermost folder, such as '{'/'.join(folder)}', is a class. "
                "To join them by the name of one level of folders, use --class-level."
            )


def _check_no_hidden_splits(folders: Files) -> None:
    """Beside train/, holdout/ is a split too, whose classes must not be dealt out for training."""
    nested = [folder for folder in folders if len(folder) > 1]
    named = next((folder for folder in nested if folder[-2].lower() in SPLIT_NAMES), None)
    other = next((folder for folder in nested if not split_in(folder[-2])), None)
    if named and other:
        raise UserError(
            f"'{'/'.join(named[:-1])}' is named like a split, and '{'/'.join(other[:-1])}' is not. "
            f"Name them train, val and test; or add --class-level {len(named)} to split their classes anew."
        )


def _vinyals_split(alphabet: str, character: str) -> str:
    if alphabet in OMNIGLOT_TEST or (alphabet == "Gurmukhi" and int(character[-2:]) >= 42):
        return "test"
    return "val" if alphabet in OMNIGLOT_VAL else "train"
