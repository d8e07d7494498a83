"""Layouts in which a folder names the class: plain, and under split folders."""

import os
import re
import shlex
from collections import defaultdict

from dist_msml.core.errors import UserError
from dist_msml.importers.found import (
    CONTAINER,
    SPLIT_NAMES,
    UNLABELLED,
    Found,
    class_part,
    shared_depth,
    split_in,
    without_split,
)
from dist_msml.importers.reading import Reading
from dist_msml.importers.tree import Files, Folder

SplitFolders = dict[tuple[str, str], Files]
"""The folders in each split of each data set."""

PREVIEWS = re.compile(r"(?i)_?(thumbs?|thumbnails?|previews?)")
MANY_CLASSES = 5


def has_class_folders(images: Files) -> bool:
    """Whether the folders tell images apart by more than their split, as train/ and test_images/ do not."""
    depth = shared_depth(images)
    names = {
        class_part(folder[depth:]) for folder in images if not UNLABELLED.fullmatch("".join(folder[-1:]))
    }
    return len({name for name in names if name and not CONTAINER.fullmatch(without_split(name[-1]))}) > 1


def split_folders(images: Files) -> SplitFolders:
    """`<split>/<class>/*`, or `<class>/<split>/*`, where there are at least two splits."""
    depth = shared_depth(images)
    inverted = all(len(f) > depth + 1 and f[-1].lower() in SPLIT_NAMES for f in images)
    splits: SplitFolders = defaultdict(lambda: defaultdict(list))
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
            origin = "/".join(filter(None, map(without_split, parts[: at + 1])))
            splits[origin, split][inner] += blobs
            parents.add(parts[:at])
            plainly_named |= parts[at].lower() in SPLIT_NAMES
        elif CONTAINER.fullmatch(
            without_split(parts[at])
        ):  # A test folder without labels, or a class of trains.
            unlabelled.add((parts[:at], split))
    if len({*(split for _, split in splits), *(s for parent, s in unlabelled if parent in parents)}) < 2:
        return {}
    if not plainly_named and 2 * sum(map(len, splits.values())) < len(images):  # `bullet train`, `test tube`.
        return {}
    return splits


def read_split_folders(splits: SplitFolders, reading: Reading) -> Found:
    found = Found("split folders of class folders", by_folders=True)
    for (origin, split), folders in splits.items():
        name = next(iter(folders))[-1]
        # For loaders that need class folders, unlabelled images are put in test/test/ or test/unknown/.
        lone = len(folders) == 1 and name not in reading.keep
        if not (lone and (name.lower() == "unknown" or CONTAINER.fullmatch(without_split(name)))):
            _add_classes(found, split, folders, reading, origin)
    return found


def read_class_folders(images: Files, reading: Reading) -> Found:
    """`<class>/*`, possibly nested. Classes of one name in several sources are one class."""
    sources: dict[Folder, Files] = defaultdict(dict)
    for folder, blobs in images.items():
        sources[folder[:1]][folder] = blobs
    found = Found("class folders", by_folders=True)
    for source, folders in sources.items():
        _add_classes(found, None, folders, reading, "".join(source))
    return found


def empty_folders(everything: Files, images: Files, found: Found) -> list[str]:
    """The folders that lie beside a class's, and have no image anywhere in them."""
    used = {blob for c in found.classes.values() for blob in c.images}
    classes = [folder for folder, blobs in images.items() if blobs[0] in used]
    depth = shared_depth(classes)
    parents = {folder[:level] for folder in classes for level in range(max(depth, 1), len(folder))}
    filled = {folder[:level] for folder in images for level in range(len(folder) + 1)}
    return ["/".join(folder) for folder in everything if folder[:-1] in parents and folder not in filled]


def _add_classes(found: Found, split: str | None, folders: Files, reading: Reading, origin: str) -> None:
    depth = min(shared_depth(folders), max(map(len, folders)) - 1)
    folders = {f: blobs for f, blobs in folders.items() if not _is_no_class(f, depth, folders, reading)}
    folders = _unwrapped(folders, found)
    if level := reading.class_level:
        for folder, blobs in folders.items():
            if len(folder) >= level:
                found.add(split, folder[level - 1], blobs, origin)
            else:
                found.loose += blobs
        return
    _check_no_hidden_splits(folders)
    _check_all_labelled(folders, reading)
    for folder, blobs in folders.items():
        for level in range(1, len(folder)):
            if folder[:level] in folders:
                raise UserError(_two_levels(folder, level, folders))
        found.add(split, "/".join(folder), blobs, origin)
        if len(folder) > 1 and not found.notes:
            found.notes.append(
                f"Each innermost folder, such as '{'/'.join(folder)}', is a class. "
                "To join them by the name of one level of folders, use --class-level."
            )


def _two_levels(folder: Folder, level: int, folders: Files) -> str:
    """The ways to read `folder` and the one at `level` that holds it, which both have images."""
    depth = len(folder)
    several = len({other[depth - 1] for other in folders if len(other) >= depth}) > 1
    deeper = f", or --class-level {depth} for the inner one" * several
    # By its name alone, --ignore would also leave out a class of that name.
    named_twice = any(folder[level] in other[:level] for other in folders)
    inner = "/".join(folder[0 if named_twice else level : level + 1])
    return (
        f"'{'/'.join(folder[:level])}' holds images, and so does '{'/'.join(folder)}' inside it. "
        f"Say which is the class: --class-level {level} for the outer folder{deeper}. "
        f"To leave the inner one out, add --ignore {shlex.quote(inner)}."
    )


def _is_no_class(folder: Folder, depth: int, folders: Files, reading: Reading) -> bool:
    """Whether its name says that it holds unlabelled images, or small copies of those beside it."""
    if not folder or any(name in reading.keep for name in folder):
        return False
    previews = PREVIEWS.fullmatch(folder[-1]) and (folder[:-1] in folders or "nail" in folder[-1])
    return bool(previews) or any(map(UNLABELLED.fullmatch, folder[depth:]))


def _unwrapped(folders: Files, found: Found) -> Files:
    """Drop the outer folders that hold every class, and any image lying loose beside the classes."""
    if len(folders) == 1:
        return {folder[-1:]: blobs for folder, blobs in folders.items() if folder}
    depth = shared_depth(folders)
    inner = {folder[depth:]: blobs for folder, blobs in folders.items()}
    if loose := inner.pop((), None):
        found.loose += loose
        if len(inner) > 1 and next(iter(inner))[: shared_depth(inner)] not in inner:
            return _unwrapped(inner, found)
    return inner


def _check_all_labelled(folders: Files, reading: Reading) -> None:
    """A test/ among the classes, or a folder beside the one that holds them all, may be no class."""
    flat = [folder[0] for folder in folders if len(folder) == 1]
    holders = {folder[0] for folder in folders if len(folder) > 1}
    doubtful = [
        name for name in flat if name.lower() in ("test", "testing", "test_images", "predict", "query")
    ]
    if "train" in flat:
        doubtful = []
    if len(holders) == 1 and not holders & set(flat):
        many = len(folders) - len(flat) >= max(MANY_CLASSES, 2 * len(flat))
        doubtful = flat if many or CONTAINER.fullmatch(without_split(*holders)) else doubtful
    if doubtful := [name for name in doubtful if name not in reading.keep]:
        keep, ignore = (
            " ".join(f"--{o} {shlex.quote(name)}" for name in doubtful) for o in ("keep", "ignore")
        )
        raise UserError(
            f"{os.path.dirname(folders[doubtful[0],][0].name)} may be a class, or hold unlabelled images. "
            f"Say which: {keep} for a class, or {ignore} to leave it out."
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
