"""What a benchmark states about itself, and what follows from that: its download, and checking a copy."""

__lazy_modules__ = ["dist_msml.data.fetch", "dist_msml.importers.found", "dist_msml.importers.tree"]

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from dist_msml.core.errors import UserError, some
from dist_msml.core.files import cache_dir
from dist_msml.data import SPLITS
from dist_msml.data.fetch import fetch_file
from dist_msml.importers.found import Found
from dist_msml.importers.tree import Files

MAX_DOWNLOAD_BYTES = 2**33

Key = tuple[str | None, str]
"""A class: its split, if it has one, and its name."""
Placement = dict[Key, Key]
"""For each class of a copy, its published split and name. One that is absent is not the benchmark's."""


@dataclass(frozen=True)
class Protocol:
    """How published results are scored."""

    image_size: int
    ways: tuple[int, ...] = (5,)
    shots: tuple[int, ...] = (1, 5)
    queries: int = 15


@dataclass(frozen=True)
class Benchmark:
    name: str
    terms: str
    sizes: tuple[int, int, int]
    """Classes in train, val and test."""
    images: int
    protocol: Protocol
    place: Callable[[list[Key]], Placement]
    expects: str
    """How a copy names its classes, for the message that refuses one."""
    files: Mapping[str, str] = field(default_factory=dict)
    """The addresses of its files, with their MD5 sums, if it can be downloaded."""
    read: Callable[[Files], Found | None] | None = None
    """Recognises and reads a layout that only this benchmark has."""
    rotations: int = 1

    def fits(self, classes: list[Key]) -> bool:
        """Whether these are its classes, each in its published split."""
        placed = self.place(classes)
        return self._is_whole(placed) and all(placed.get(key, (None,))[0] == key[0] for key in classes)

    def apply(self, found: Found) -> None:
        """Give a copy the published split, or refuse it."""
        classes = list(found.classes)
        placed = self.place(classes)
        foreign = dict.fromkeys(name for split, name in classes if (split, name) not in placed)
        if foreign or not self._is_whole(placed):
            raise UserError(
                f"this is not a copy of {self.name}, which has {' / '.join(map(str, self.sizes))} classes, "
                f"{self.expects}. The source has {' / '.join(map(str, _sizes(placed)))} of them"
                + (f", and {len(foreign):,} others: {some(map(repr, foreign))}" if foreign else "")
                + ". Without --benchmark, it is prepared as a data set of your own."
            )
        copies, found.classes = found.classes, {}
        for key, c in copies.items():
            found.images(*placed[key]).extend(c.images)
        found.name, found.rotations = self.name, self.rotations
        ways, shots = (" and ".join(map(str, n)) for n in (self.protocol.ways, self.protocol.shots))
        found.notes.append(
            f"Split as {self.name} is published. Papers score {ways} ways with {shots} shots and "
            f"{self.protocol.queries} queries, at {self.protocol.image_size} pixels."
        )
        if (count := sum(len(c.images) for c in found.classes.values())) != self.images:
            found.notes.append(f"This copy has {count:,} images; the published set has {self.images:,}.")

    def download(self) -> list[Path]:
        """Its files, from the cache where they are already there."""
        if not self.files:
            raise UserError(
                f"{self.name} cannot be downloaded. Give your copy, with --benchmark {self.name}."
            )
        paths = []
        for url, md5 in self.files.items():
            paths.append(cache_dir() / "downloads" / self.name / url.rpartition("/")[2])
            try:
                fetch_file(url, paths[-1], partial(_fault, md5), MAX_DOWNLOAD_BYTES)
            except UserError as error:
                raise UserError(
                    f"{error}\nIf you have a copy, give its files or folder in place of the name, "
                    f"with --benchmark {self.name}."
                ) from None
        return paths

    def _is_whole(self, placed: Placement) -> bool:
        return _sizes(placed) == self.sizes


def by_lists(**lists: str) -> Callable[[list[Key]], Placement]:
    """Place classes by the published names of each split. Numbered classes keep the split that they have."""
    published = {name: split for split, names in lists.items() for name in names.split()}

    def place(classes: list[Key]) -> Placement:
        if all(name.isdigit() for _, name in classes):
            return as_given(classes)
        names = {key: key[1].rpartition("/")[2].lower().replace(" ", "_") for key in classes}
        return {key: (published[name], name) for key, name in names.items() if name in published}

    return place


def as_given(classes: list[Key]) -> Placement:
    """Keep the copy's own splits. Numbers that start again in each split are told apart by it."""
    counts = Counter(name for _, name in classes)
    again = any(count > 1 and name.isdigit() for name, count in counts.items())
    return {(split, name): (split, f"{split}/{name}" if again else name) for split, name in classes if split}


def _sizes(placed: Placement) -> tuple[int, ...]:
    counts = Counter(split for split, _ in set(placed.values()))
    return tuple(counts[split] for split in SPLITS)


def _fault(md5: str, path: Path) -> str | None:
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest()
    return None if actual == md5 else f"has MD5 {actual}, not {md5}: it is cut short or has changed"
