"""A prepared data set, as training and evaluation see it."""

__lazy_modules__ = ["dist_msml.data.synthetic"]

import hashlib
import math
import os
import shlex
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, batched, pairwise
from pathlib import Path

from filelock import FileLock

from dist_msml.core.errors import UserError, some
from dist_msml.core.files import atomic_path, cache_dir
from dist_msml.core.workers import Workers, parallel_map, progress
from dist_msml.data import SPLITS
from dist_msml.data.cache import Cache
from dist_msml.data.decoded import DecodedSplit, Decoding
from dist_msml.data.fetch import MissingError, is_url
from dist_msml.data.fingerprints import DTYPE, fingerprints_of
from dist_msml.data.images import as_seen
from dist_msml.data.manifest import MANIFEST, ImageClass, Manifest, Shard, Split, parse_manifest
from dist_msml.data.shards import ADVICE, ShardError, ShardStore
from dist_msml.data.synthetic import synthetic_folder


class Dataset:
    def __init__(self, store: ShardStore, manifest: Manifest) -> None:
        self.name = manifest.name
        self.synthetic = manifest.synthetic
        self.data_hash = manifest.data_hash
        self.rotated = manifest.rotations > 1
        #: Each stored class stands for one class at each of these rotations, in degrees.
        self.angles = tuple(range(0, 90 * manifest.rotations, 90))
        self.splits = [split for split in SPLITS if split in manifest.splits]
        self._store = store
        self._manifest = manifest
        self._workers = Workers(processes=store.portable, waits=store.remote is not None)

    def classes(self, split: str) -> list[ImageClass]:
        """The classes of `split`, in the order of their rows. Each rotation is a class of its own."""
        stored = self._split(split).classes
        if not self.rotated:
            return list(stored)
        return [_rotated(c, degrees) for c in stored for degrees in self.angles]

    def families(self, split: str) -> list[tuple[str, int]]:
        """For each of `classes`, its outer folder, such as an alphabet, and its rotation."""
        outer = [c.name.rpartition("/")[0] for c in self._split(split).classes]
        return [(folder, rotation) for folder in outer for rotation in range(len(self.angles))]

    def stored_classes(self, split: str) -> list[ImageClass]:
        """The classes of `split`, without their rotations."""
        return self._split(split).classes

    def fingerprints(self, split: str) -> list[bytes]:
        """Those of each stored class. For a version 1 manifest they are taken from the shards, and cached."""
        stored = self._split(split)
        if all(c.fingerprints for c in stored.classes):
            return [c.fingerprints for c in stored.classes]
        ends = list(accumulate((c.count * DTYPE.itemsize for c in stored.classes), initial=0))
        key = hashlib.sha256("".join(shard.sha256 for shard in stored.shards).encode()).hexdigest()
        path = cache_dir() / "fingerprints" / key[:32]
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            cached = path.read_bytes() if path.exists() else b""
            content = cached[32:]
            if hashlib.sha256(content).digest() != cached[:32]:
                content = self._read_fingerprints(split)
                with atomic_path(path) as scratch:
                    scratch.write_bytes(hashlib.sha256(content).digest() + content)
        return [content[start:end] for start, end in pairwise(ends)]

    def files(self, split: str) -> Iterator[tuple[str, bytes]]:
        """Each stored image of `split` as `shard/name`, with its bytes, class by class."""
        return (file for shard in self._split(split).shards for file in self._store.images(shard))

    def verify(self, splits: Iterable[str], *, whole: bool = False) -> None:
        """Name any shard of `splits` that is missing or cut. Images are checked later, as they are read.

        With `whole`, every byte is checked now, and shards on a server are fetched for that.
        """
        shards = [shard for split in splits for shard in self._split(split).shards]

        def problem(shard: Shard) -> str | None:
            try:
                self._store.check_whole(shard) if whole else self._store.check_size(shard)
            except ShardError as error:  # Any other ends the check: no sitting through every shard's retries.
                return error.problem
            return None

        if problems := list(filter(None, self._store.each(problem, shards))):
            raise UserError(some(problems, 10, "\n") + f"\n{ADVICE}")

    def decoded(
        self,
        split: str,
        *,
        size: int,
        channels: int,
        interpolation: str = "bilinear",
        cache_bytes: float = math.inf,
    ) -> DecodedSplit:
        """The centre squares of the images of `split`. None is read before it is asked for."""
        decoding, cache = Decoding(size, channels, interpolation), Cache(cache_bytes)
        cache.trim()
        store = self._store.for_streaming(cache)
        return DecodedSplit(store, self._split(split), self._manifest.rotations, decoding, self._workers)

    def _read_fingerprints(self, split: str) -> bytes:
        shards, parts = self._split(split).shards, []
        each = parallel_map if self._store.portable else map
        with progress(f"fingerprinting {split}", sum(shard.count for shard in shards)) as bar:
            for part in each(partial(_shard_fingerprints, self._store), shards):
                parts.append(part)
                bar.update(len(part) // DTYPE.itemsize)
        return b"".join(parts)

    def _split(self, split: str) -> Split:
        if split not in self.splits:
            raise UserError(f"{self._store.location} has no {split} split, only {' and '.join(self.splits)}")
        return self._manifest.splits[split]


def open_dataset(location: str | os.PathLike[str]) -> Dataset:
    """Open a prepared folder, the fsspec address of one, or "synthetic". Only the manifest is read."""
    location = os.fspath(location)
    if location == "synthetic":
        location = str(synthetic_folder())
    if is_url(location):
        location = location.replace(f"/{MANIFEST}", "")
    else:
        location = str(_prepared_folder(Path(location).expanduser()))
    store = ShardStore(location)
    try:
        return Dataset(store, parse_manifest(store.read_manifest(), f"{store.location}/{MANIFEST}"))
    except MissingError as error:
        raise UserError(f"there is no data set at {store.location}: {error}") from None


def _prepared_folder(path: Path) -> Path:
    folder = path.parent if path.name == MANIFEST else path
    if (folder / MANIFEST).is_file():
        return folder.absolute()
    quoted = shlex.quote(str(folder))
    if folder.exists():
        raise UserError(
            f"{folder} is not a prepared data set: it has no {MANIFEST}. Prepare it with\n"
            f"  python -m dist_msml.prepare {quoted} --out DIR\nand use DIR instead."
        )
    raise UserError(
        f"there is no data set at {folder}. Prepare one with\n"
        f"  python -m dist_msml.prepare SOURCE --out {quoted}\n"
        "where SOURCE is your images, or the name of a benchmark to download."
    )


def _shard_fingerprints(store: ShardStore, shard: Shard) -> bytes:
    images = (as_seen(content, name) for name, content in store.images(shard))
    return b"".join(b"".join(fingerprints_of(group)) for group in batched(images, 128))


def _rotated(stored: ImageClass, degrees: int) -> ImageClass:
    digest = hashlib.sha256(f"{stored.hash} {degrees}".encode()).hexdigest() if degrees else stored.hash
    name = f"{stored.name}/rot{degrees:03d}"
    return ImageClass(name=name, count=stored.count, hash=digest, earlier_hashes=stored.earlier_hashes)
