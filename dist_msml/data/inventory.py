"""Decode every source image once: to check it, to hash its pixels, and to convert it where it needs that."""

import errno
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, groupby
from typing import NamedTuple

from dist_msml.core.errors import UserError, some
from dist_msml.core.workers import parallel_map, progress, usable_cores
from dist_msml.data.blobs import Blob, SourceClass, Spool
from dist_msml.data.fingerprints import fingerprints_of, is_overlap, overlaps
from dist_msml.data.images import hash_pixels, store
from dist_msml.data.manifest import ImageClass
from dist_msml.data.names import spelling

MAX_NAMED = 20
PLACEHOLDER = 20
"""A picture in so many classes, such as "no image available", says nothing about any of them."""
OMNIGLOT_DOT = bytes.fromhex("2b81a7be29bad578b2d830bc34cd7a2d5c9a019668b9830e1c866133409dfe06")
"""Two people drew Braille's first character, a training class, on the very same pixels. Neither drawing is a
copy, and the published episodes of 5 shots and 15 queries need all 20."""


class StoredImage(NamedTuple):
    hash: bytes
    extension: str
    blob: Blob
    fingerprint: bytes


@dataclass
class StoredClass:
    """A class whose images are ready for a shard, in the order of their hashes."""

    name: str
    split: str | None
    images: list[StoredImage]
    earlier_hashes: set[str] = field(default_factory=set)

    @property
    def fingerprints(self) -> bytes:
        return b"".join(image.fingerprint for image in self.images)

    def describe(self) -> ImageClass:
        content = _hash_class(self.images)
        return ImageClass(
            name=self.name,
            count=len(self.images),
            hash=content,
            fingerprints=self.fingerprints,
            earlier_hashes=tuple(sorted(self.earlier_hashes - {content})),
        )


@dataclass
class Inventory:
    classes: list[StoredClass] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    shrunk: int = 0
    repeated: list[str] = field(default_factory=list)
    """Files left out because their class already has that picture."""

    def shared_images(self) -> Iterator[tuple[str, str]]:
        """Pairs of files that hold the same picture and lie in different splits."""
        earlier: dict[bytes, str] = {}
        for split in ("test", "val", "train"):
            images = [image for c in self.classes if c.split == split for image in c.images]
            yield from ((image.blob.name, earlier[image.hash]) for image in images if image.hash in earlier)
            if split != "train":
                earlier.update((image.hash, image.blob.name) for image in images)


class _Checked(NamedTuple):
    hash: bytes
    extension: str
    converted: bytes | None
    shrunk: bool
    fingerprint: bytes = b""


def take_inventory(
    classes: list[SourceClass], spool: Spool, shorter_side: int, *, skip_unreadable: bool = False
) -> Inventory:
    inventory = Inventory()
    results = _check_all([blob for c in classes for blob in c.images], shorter_side)
    for source in classes:
        images = []
        for blob, result in zip(source.images, results, strict=False):
            if isinstance(result, str):
                inventory.unreadable.append(result)
                if not skip_unreadable and len(inventory.unreadable) == MAX_NAMED:
                    raise _unreadable(inventory.unreadable)
                continue
            if result.converted is not None:
                blob = spool.add(blob.name, result.converted)
            images.append(StoredImage(result.hash, result.extension, blob, result.fingerprint))
            inventory.shrunk += result.shrunk
        if images:
            images.sort()
            kept: list[StoredImage] = []
            for pixels, group in groupby(images, key=lambda image: image.hash):
                copies, allowed = list(group), 2 if pixels == OMNIGLOT_DOT else 1
                kept += copies[:allowed]
                inventory.repeated += [image.blob.name for image in copies[allowed:]]
            inventory.classes.append(StoredClass(source.name, source.split, kept, {_hash_class(images)}))
    next(results, None)  # Ends the workers and the bar.
    if inventory.unreadable and not (skip_unreadable and inventory.classes):
        raise _unreadable(inventory.unreadable)
    return inventory


def check_spellings(classes: list[SourceClass]) -> None:
    """`Snow_Owl` and `snow owl` are likely one class, and could land in two splits."""
    first: dict[str, SourceClass] = {}
    for c in classes:
        twin = first.setdefault(spelling(c.name), c)
        if twin.name != c.name:
            raise UserError(
                f"'{twin.name}' ({twin.images[0].name}) and '{c.name}' ({c.images[0].name}) look like one "
                "class. Spell them alike if they are, or tell them apart by more than case, accents, "
                "separators or leading zeros."
            )


def copied_classes(classes: list[StoredClass]) -> list[tuple[int, int]]:
    """Pairs of indices of classes that share so many pictures, in any encoding, that they are one class."""
    counts = [len(c.images) for c in classes]
    pairs = overlaps([c.fingerprints for c in classes], counts)
    # Exact copies count even among pictures that all look alike.
    first: dict[bytes, int] = {}
    holders: dict[bytes, set[int]] = defaultdict(set)
    for i, c in enumerate(classes):
        for image in c.images:
            if (j := first.setdefault(image.hash, i)) != i:
                holders[image.hash] |= {i, j}
    shared = Counter(
        pair
        for group in holders.values()
        if len(group) < PLACEHOLDER
        for pair in combinations(sorted(group), 2)
    )
    pairs += [(i, j) for (i, j), count in shared.items() if is_overlap(count, min(counts[i], counts[j]))]
    return sorted({(min(pair), max(pair)) for pair in pairs})


def _hash_class(images: list[StoredImage]) -> str:
    return hashlib.sha256(b"".join(image.hash for image in images)).hexdigest()


def _check_all(blobs: list[Blob], shorter_side: int) -> Iterator[_Checked | str]:
    # Jobs are small enough to keep every core busy on a few large photos, and to stop soon when asked.
    step = max(1, min(128, len(blobs) // (32 * usable_cores())))
    jobs = [blobs[start : start + step] for start in range(0, len(blobs), step)]
    with progress("reading images", len(blobs)) as bar:
        for results in parallel_map(partial(_check, shorter_side=shorter_side), jobs):
            bar.update(len(results))
            yield from results


def _check(blobs: list[Blob], shorter_side: int) -> list[_Checked | str]:
    """For each image its hash and stored form, or what is wrong with it."""
    results: list[_Checked | str] = []
    images = []
    for blob in blobs:
        try:
            content = blob.read()
            stored = store(content, blob.name, shorter_side)
            converted = None if stored.content is content else stored.content
            results.append(_Checked(hash_pixels(stored.image), stored.extension, converted, stored.shrunk))
            images.append(stored.image)
        except UserError as error:
            results.append(str(error))
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError from None
            results.append(f"{blob.name} cannot be read: {error.strerror or error}")
    looks = iter(fingerprints_of(images))
    return [it if isinstance(it, str) else it._replace(fingerprint=next(looks)) for it in results]


def _unreadable(problems: list[str]) -> UserError:
    count = f"{'at least ' if len(problems) >= MAX_NAMED else ''}{len(problems):,}"
    listed = some(problems, MAX_NAMED, "\n  ")
    return UserError(
        f"{count} of the images cannot be used:\n  {listed}\n"
        "Repair or remove them, or leave them out with --skip-unreadable."
    )
