"""Which class goes to which split. Few-shot results mean something only if no class is in two."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from dist_msml.core.errors import UserError, some
from dist_msml.data import SPLITS
from dist_msml.data.blobs import Blob, SourceClass
from dist_msml.data.names import read_names
from dist_msml.importers.lists import read_class_list

FRACTIONS = (0.64, 0.16, 0.20)
USUAL_WAYS = 5


def pooled(classes: list[SourceClass]) -> list[SourceClass]:
    """The classes without their splits, each with its images from all of them."""
    images: dict[str, list[Blob]] = defaultdict(list)
    for c in classes:
        images[c.name] += c.images
    return [SourceClass(name, None, blobs) for name, blobs in images.items()]


def check_related_names(classes: list[SourceClass], any_level: bool) -> None:
    """Refuse `farm/owl` and `zoo/owl`, or `rex/visit1` and `rex/visit2`, in two of the source's splits.

    If `any_level` of the folders may be the class, so are `rex/park` and `rex/beach`.
    """
    first: dict[object, SourceClass] = {}
    for c, name in zip(classes, read_names([c.name for c in classes]), strict=True):
        outer = name.parts[:-1] if any_level and not name.is_character else ()
        for key in (name.parts, name.last or name.parts, *((part,) for part in outer)):
            if (twin := first.setdefault(key, c)).split != c.split:
                advice = (
                    class_levels([c.name for c in classes], " --split-by-class")
                    if any_level and "/" in twin.name + c.name
                    else "If they are one, add --split-by-class, which keeps them in one split. "
                    "If not, add --separate-labels."
                )
                raise UserError(
                    f"'{twin.name}' ({twin.split}) and '{c.name}' ({c.split}) look like one class, and a "
                    f"few-shot test needs classes that training never saw.\n{advice}"
                )


def class_levels(names: list[str], also: str = "") -> str:
    """The ways to read nested folders, each with the options that choose it."""
    paths = [name.split("/") for name in names]
    lines = ["Say what a class is:"]
    for level in range(max(map(len, paths))):
        labels = sorted({path[level] for path in paths if len(path) > level})
        if len(labels) > 1:
            unsplit = " --fractions 0 0 1" * (len(labels) < 2 * len(SPLITS))
            lines.append(
                f"--class-level {level + 1}{also}{unsplit} gives {len(labels):,} classes, "
                f"such as {some(map(repr, labels[:3]))}"
            )
    return "\n  ".join([*lines, "--separate-labels gives a class for each innermost folder"])


def check_given_splits(classes: list[SourceClass]) -> None:
    splits: dict[str, list[str]] = defaultdict(list)
    for c in classes:
        if c.split is None:
            raise UserError(
                f"some files name a split, but not that of {c.images[0].name}. "
                "Put train, val or test in its name, or split all the classes anew with --split-by-class."
            )
        splits[c.name].append(c.split)
    if shared := [f"'{name}' ({', '.join(where)})" for name, where in splits.items() if len(where) > 1]:
        raise UserError(
            f"the source's splits share {len(shared):,} of its {len(splits):,} classes: {some(shared, 3)}. "
            "A few-shot test needs classes that training never saw.\n"
            "Add --split-by-class to pool the images and split them by class. If the splits hold different "
            "classes that only have the same labels, such as 0, 1 and 2, add --separate-labels instead."
        )


def apply_lists(classes: list[SourceClass], lists: Mapping[str, Blob], notes: list[str]) -> list[SourceClass]:
    """Split by the user's lists. Without a list for train, it gets the classes that no list names."""
    known = {c.name: c for c in pooled(classes)}
    for split, blob in lists.items():
        names = read_class_list(blob, known)
        if not names:
            raise UserError(f"{blob.name} lists no classes")
        if unknown := [repr(name) for name in names if name not in known]:
            raise UserError(
                f"{blob.name} lists classes that the source does not have: {some(unknown)}. "
                f"Its classes are {some(map(repr, known))}."
            )
        for name in names:
            if known[name].split not in (None, split):
                raise UserError(f"class '{name}' is listed for two splits, {known[name].split} and {split}")
            known[name].split = split
    notes.append(f"Split by the lists {some(blob.name for blob in lists.values())}.")
    unlisted = [c for c in known.values() if c.split is None]
    if "train" not in lists:
        for c in unlisted:
            c.split = "train"
    elif unlisted:
        notes.append(
            f"Classes left out, as no list names them ({len(unlisted):,}): {some(c.name for c in unlisted)}"
        )
    return [c for c in known.values() if c.split]


def split_sizes(count: int, fractions: Sequence[float]) -> dict[str, int]:
    """Classes for each split: its fraction, but at least five, or an equal share if there are too few."""
    shares = {split: f / sum(fractions) for split, f in zip(SPLITS, fractions, strict=True) if f}
    floor = min(USUAL_WAYS, count // len(shares))
    if count < 2:
        raise UserError(f"found {count} class, and a task needs at least 2. Add images of other classes.")
    if floor < 2:
        raise UserError(
            f"found {count} classes. Each split ({', '.join(shares)}) needs "
            f"at least 2 of its own, and {USUAL_WAYS} for {USUAL_WAYS}-way episodes. With so few, use them "
            "with `predict`, or keep them all for testing with --fractions 0 0 1."
        )
    sizes = {split: max(floor, round(share * count)) for split, share in shares.items()}
    while excess := sum(sizes.values()) - count:
        sizes[max(sizes, key=sizes.__getitem__)] -= 1 if excess > 0 else -1
    return sizes
