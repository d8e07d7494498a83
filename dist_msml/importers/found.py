"""What an importer returns, and how names give away a split."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from dist_msml.data.blobs import Blob, SourceClass
from dist_msml.importers.tree import Files, Folder, clean_name

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
#: Also what a whole name may be. Inside a longer name, `base` and `novel` say nothing.
SPLIT_NAMES = SPLIT_WORDS | {"base": "train", "novel": "test"}


@dataclass
class Found:
    layout: str
    classes: dict[tuple[str | None, str], SourceClass] = field(default_factory=dict)
    read: list[Blob] = field(default_factory=list)
    """Files that were used but are not among the images: lists, labels, pickles."""
    notes: list[str] = field(default_factory=list)
    name: str | None = None
    rotations: int = 1

    def images(self, split: str | None, label: str) -> list[Blob]:
        """The images of a class, to add to."""
        key = (split, clean_name(label))
        if key not in self.classes:
            self.classes[key] = SourceClass(key[1], split, [])
        return self.classes[key].images


def split_in(name: str) -> str | None:
    """The split that a name such as `Validation`, `seg_train` or `test-00001.parquet` speaks of."""
    words = [SPLIT_WORDS[word] for word in re.findall(r"[^\W\d_]+", name.lower()) if word in SPLIT_WORDS]
    return words[-1] if words else SPLIT_NAMES.get(os.path.splitext(name)[0].lower())


def innermost_split(names: Iterable[str]) -> str | None:
    return next(filter(None, map(split_in, reversed(list(names)))), None)


def shared_depth(folders: Iterable[Folder]) -> int:
    """How many outer folders all of `folders` lie in. Their names say nothing about splits or classes."""
    levels = zip(*folders, strict=False)
    return sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))


def with_splits(files: Files) -> list[tuple[Blob, str | None]]:
    """Each file, with the split that its name or its folders give."""
    depth = shared_depth(files)
    return [
        (blob, innermost_split([*folder[depth:], os.path.basename(blob.name)]))
        for folder, blobs in files.items()
        for blob in blobs
    ]
