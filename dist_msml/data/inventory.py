"""Decode every source image once: to check it, to hash its pixels, and to convert it where it needs that."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from dist_msml.core.errors import UserError, some
from dist_msml.core.workers import parallel_map, progress, usable_cores
from dist_msml.data.blobs import Blob, SourceClass, Spool
from dist_msml.data.images import hash_pixels, store
from dist_msml.data.manifest import ImageClass

MAX_NAMED = 20


class StoredImage(NamedTuple):
    hash: bytes
    extension: str
    blob: Blob


@dataclass
class StoredClass:
    """A class whose images are ready for a shard, in the order of their hashes."""

    name: str
    split: str | None
    images: list[StoredImage]

    def describe(self) -> ImageClass:
        content = hashlib.sha256(b"".join(image.hash for image in self.images))
        return ImageClass(name=self.name, count=len(self.images), hash=content.hexdigest())


@dataclass
class Inventory:
    classes: list[StoredClass] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    shrunk: int = 0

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
            images.append(StoredImage(result.hash, "jpg" if result.extension == "jpg" else "png", blob))
            inventory.shrunk += result.shrunk
        if images:
            inventory.classes.append(StoredClass(source.name, source.split, sorted(images)))
    next(results, None)  # Ends the workers and the bar.
    if inventory.unreadable and not (skip_unreadable and inventory.classes):
        raise _unreadable(inventory.unreadable)
    return inventory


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
    for blob in blobs:
        try:
            content = blob.read()
            stored = store(content, blob.name, shorter_side)
        except UserError as error:
            results.append(str(error))
        except OSError as error:
            results.append(f"{blob.name} cannot be read: {error.strerror or error}")
        else:
            converted = None if stored.content is content else stored.content
            results.append(_Checked(hash_pixels(stored.image), stored.extension, converted, stored.shrunk))
    return results


def _unreadable(problems: list[str]) -> UserError:
    count = f"{'at least ' if len(problems) >= MAX_NAMED else ''}{len(problems):,}"
    listed = some(problems, MAX_NAMED, "\n  ")
    return UserError(
        f"{count} of the images cannot be used:\n  {listed}\n"
        "Repair or remove them, or leave them out with --skip-unreadable."
    )
