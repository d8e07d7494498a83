"""Writing a data set: WebDataset shards in a canonical order, and then the manifest that makes them count."""

import errno
import hashlib
import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from dist_msml.core.errors import UserError, some
from dist_msml.core.files import atomic_path, write_text
from dist_msml.core.workers import progress, threaded_map
from dist_msml.data import SHORTER_SIDE, SPLITS
from dist_msml.data.blobs import SourceClass, Spool
from dist_msml.data.fetch import MissingError, is_url
from dist_msml.data.index import entry
from dist_msml.data.inventory import StoredClass, StoredImage, check_spellings, copied_classes, take_inventory
from dist_msml.data.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    Draw,
    Manifest,
    Shard,
    Split,
    check_disjoint,
    hash_content,
    parse_manifest,
)
from dist_msml.data.shards import ShardStore
from dist_msml.data.uploading import local_folder, upload

SHARD_IMAGES = 1000
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)  # No owner, and time 0.
_HEADER_SUM = int(_HEADER[148:154], 8) - sum(_HEADER[124:135])


class _ShardJob(NamedTuple):
    path: Path
    split: str
    first_row: int
    samples: list[tuple[int, StoredImage]]


@contextmanager
def staging(out: Path) -> Iterator[Spool]:
    """Scratch space inside `out`, for one writer at a time. A failure leaves `out` as it was found."""
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    scratch = out / ".preparing"
    scratch.mkdir(parents=True, exist_ok=True)
    lock = FileLock(scratch / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"another process is preparing {out}") from None
    try:
        with closing(Spool(scratch)) as spool:
            yield spool
    except MemoryError:
        raise UserError(
            f"ran out of memory while preparing {out}. Free some memory, or use a machine that has more."
        ) from None
    except OSError as error:
        if error.errno in NO_ROOM and Path(error.filename or out).absolute().is_relative_to(out.absolute()):
            raise UserError(
                f"cannot write to {out}: {error.strerror}. Make room there, or choose another --out."
            ) from None
        raise UserError(f"cannot prepare {out}: {error}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
        for folder in (scratch, *made):
            with suppress(OSError):
                folder.rmdir()


def existing_manifest(out: str | Path, overwrite: bool) -> Manifest | None:
    """The manifest of the data set in `out`, if there is one."""
    store = ShardStore(str(out))
    try:
        content = store.read_manifest()
    except (FileNotFoundError, NotADirectoryError, MissingError):
        return None
    try:
        return parse_manifest(content, f"{store.location}/{MANIFEST}")
    except UserError as error:
        if overwrite:
            return None
        raise UserError(f"{error}\nChoose another --out, or replace that file with --overwrite.") from None


def write_dataset(
    out: str | Path,
    classes: list[StoredClass],
    scratch: Path,
    *,
    name: str,
    rotations: int = 1,
    synthetic: bool = False,
    shorter_side: int = SHORTER_SIDE,
    shard_images: int = SHARD_IMAGES,
    overwrite: bool = False,
    draw: Draw | None = None,
) -> Manifest:
    """Write `classes`, each with its split, into `out`, by way of the `staging` folder `scratch`."""
    # Order comes from content alone, so that neither names nor layout can change an episode.
    ordered = sorted(((c.describe(), c) for c in classes), key=lambda pair: (pair[0].hash, pair[0].name))
    present = [split for split in SPLITS if any(c.split == split for c in classes)]
    described = {split: [d for d, c in ordered if c.split == split] for split in present}
    check_disjoint(described)
    _check_no_copies(classes)
    data_hash = hash_content(described, rotations)
    old = existing_manifest(out, overwrite)
    if old and old.data_hash != data_hash and not overwrite:
        raise UserError(
            f"{out} holds another data set ({old.name}). "
            "Choose another --out, or replace it with --overwrite."
        )
    members = {split: [c for _, c in ordered if c.split == split] for split in present}
    shards = _write_shards(members, scratch, shard_images)
    manifest = Manifest.model_validate(
        {
            "format_version": FORMAT_VERSION,
            "name": name,
            "synthetic": synthetic,
            "rotations": rotations,
            "shorter_side": shorter_side,
            "data_hash": data_hash,
            "draw": draw,
            "splits": {split: Split(classes=described[split], shards=shards[split]) for split in present},
        }
    )
    text = manifest.model_dump_json(indent=1) + "\n"
    if is_url(str(out)):
        upload(manifest, text, old, scratch, str(out))
    else:
        _publish(manifest, text, old, scratch, Path(out))
    return manifest


def write_arrays(
    out: str | Path,
    splits: Mapping[str, Mapping[str, Iterable[np.ndarray]]],
    *,
    name: str = "arrays",
    rotations: int = 1,
    synthetic: bool = False,
    shard_images: int = SHARD_IMAGES,
    overwrite: bool = False,
) -> Manifest:
    """Write {split: {class: images}}, where an image is uint8 [height, width] or [height, width, 1 or 3]."""
    if unknown := set(splits) - set(SPLITS):
        raise UserError(f"the splits are {', '.join(SPLITS)}, not {', '.join(sorted(unknown))}")
    with staging(local_folder(out)) as spool:
        classes = [
            SourceClass(label, split, [spool.add_pixels(f"{label}[{i}]", x) for i, x in enumerate(images)])
            for split, members in splits.items()
            for label, images in members.items()
        ]
        check_spellings([c for c in classes if c.images])
        return write_dataset(
            out,
            take_inventory(classes, spool, SHORTER_SIDE).classes,
            spool.folder,
            name=name,
            rotations=rotations,
            synthetic=synthetic,
            shard_images=shard_images,
            overwrite=overwrite,
        )


def _check_no_copies(classes: list[StoredClass]) -> None:
    pairs = [(classes[i], classes[j]) for i, j in copied_classes(classes)]
    if leaks := [
        f"'{a.name}' ({a.split}) and '{b.name}' ({b.split})" for a, b in pairs if a.split != b.split
    ]:
        raise UserError(
            f"classes in different splits hold copies of the same pictures: {some(leaks)}. "
            "A few-shot test needs classes that training never saw. Remove one class of each pair."
        )


def _write_shards(
    members: dict[str, list[StoredClass]], scratch: Path, shard_images: int
) -> dict[str, list[Shard]]:
    jobs, first_label = [], 0
    for split, classes in members.items():
        # Labels run on from split to split, so that no other reader takes two classes for one.
        samples = [(label, image) for label, c in enumerate(classes, first_label) for image in c.images]
        first_label += len(classes)
        for row in range(0, len(samples), shard_images):
            jobs.append(
                _ShardJob(scratch / f"{split}-{row}.tar", split, row, samples[row : row + shard_images])
            )
    written = []
    with progress("writing shards", sum(len(job.samples) for job in jobs)) as bar:
        for shard in threaded_map(_write_shard, jobs):
            written.append(shard)
            bar.update(shard.count)
    # Names carry a hash of all the bytes, so that a new set never writes over the shards of an old one.
    tag = hashlib.sha256("".join(shard.sha256 for shard in written).encode()).hexdigest()[:8]
    shards: dict[str, list[Shard]] = {split: [] for split in members}
    for job, shard in zip(jobs, written, strict=True):
        file = f"{job.split}-{tag}-{len(shards[job.split]):06d}.tar"
        named = shard.model_copy(update={"file": file})
        job.path.replace(scratch / file)
        (scratch / shard.index_file).replace(scratch / named.index_file)
        shards[job.split].append(named)
    return shards


def _write_shard(job: _ShardJob) -> Shard:
    index = bytearray()
    with open(job.path, "w+b", buffering=2**20) as file:
        for row, (label, image) in enumerate(job.samples, job.first_row):
            encoded = image.blob.read()
            index += entry(file.tell() + tarfile.BLOCKSIZE, encoded)  # after its header
            for extension, content in ((image.extension, encoded), ("cls", b"%d" % label)):
                file.write(_tar_member(f"{job.split}_{row:09d}.{extension}", content))
        file.write(bytes(2 * tarfile.BLOCKSIZE))
        file.write(bytes(-file.tell() % tarfile.RECORDSIZE))
        size = file.tell()
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        os.fsync(file.fileno())
    shard = Shard(
        file=job.path.name,
        count=len(job.samples),
        bytes=size,
        sha256=sha256,
        index_sha256=hashlib.sha256(index).hexdigest(),
    )
    with atomic_path(job.path.with_name(shard.index_file)) as path:
        path.write_bytes(index)
    return shard


def _tar_member(name: str, content: bytes) -> bytes:
    """The bytes that `tarfile` writes. It takes longer to build a header than to copy a small image."""
    header, path, size = bytearray(_HEADER), name.encode(), b"%011o" % len(content)
    header[: len(path)], header[124:135] = path, size
    header[148:154] = b"%06o" % (_HEADER_SUM + sum(path) + sum(size))
    return b"".join((header, content, bytes(-len(content) % tarfile.BLOCKSIZE)))


def _publish(manifest: Manifest, text: str, old: Manifest | None, scratch: Path, out: Path) -> None:
    """The old set stays whole until the new manifest replaces its own, in one step."""
    files, old_files, path = manifest.files, old.files if old else set(), out / MANIFEST
    try:
        for file in files:
            (scratch / file).replace(out / file)
        write_text(path, text)
    finally:
        published = path.exists() and path.read_bytes() == text.encode()
        for file in old_files - files if published else files - old_files:
            (out / file).unlink(missing_ok=True)
