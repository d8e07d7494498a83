"""Folders, files and archives as one tree, so that every layout also reads from inside a zip or a tar."""

import lzma
import os
import posixpath
import shutil
import tarfile
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import IO

from dist_msml.core.errors import UserError
from dist_msml.core.folders import is_litter, suffix, walk
from dist_msml.core.workers import progress
from dist_msml.data.blobs import Blob, Spool, check_file_size
from dist_msml.data.fetch import is_web_page
from dist_msml.data.images import IMAGE_SUFFIXES

MAX_UNPACKED_BYTES = 2**40
MAX_FILES = 20_000_000
MAX_NESTING = 3
MAX_FIELD_BYTES = 4096
"""A member of any kind up to this size is kept: it may be a sample's label."""

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
ARRAY_SUFFIXES = {".pkl", ".pickle", ".npz"}
BARE_PICKLES = {"train", "test", "meta"}  # CIFAR's have no extension.
PARQUET_SUFFIXES = {".parquet"}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
LIST_SUFFIXES = {".csv", ".tsv", ".txt", ".lst", ".list"} | JSON_SUFFIXES
RECORD_SUFFIXES = ARRAY_SUFFIXES | PARQUET_SUFFIXES
SMALL_SUFFIXES = IMAGE_SUFFIXES | LIST_SUFFIXES | {".cls"}

Folder = tuple[str, ...]
"""The names from a source down to one of its folders. An archive counts as a folder."""
Files = dict[Folder, list[Blob]]

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)


class Tree:
    def __init__(self, spool: Spool, skip: Path, ignore: Collection[str] = ()) -> None:
        """Archives are unpacked into `spool`. The folder `skip`, which is the output, is not read."""
        self.spool = spool
        self.files: Files = defaultdict(list)
        self._skip = skip.resolve()
        self._ignore = [clean_name(pattern).strip("/") for pattern in ignore]
        self._count = 0
        self._unpacked = 0

    def add_sources(self, sources: list[Path]) -> None:
        paths = [os.path.abspath(source) for source in sources]
        for source, path in zip(sources, paths, strict=True):
            if source.is_dir():
                # birds/images and cars/images are two folders.
                twins = {other for other in paths if os.path.basename(other) == os.path.basename(path)}
                start = os.path.commonpath([os.path.dirname(twin) for twin in twins])
                self._add_folder(source, os.path.relpath(path, start))
            elif _archive_stem(source.name) or suffix(source.name) in SMALL_SUFFIXES | RECORD_SUFFIXES:
                self._add((), Blob(str(source), str(source)), 0)
            else:
                raise UserError(f"{source} is not a folder, a zip, a tar, a list, a pickle or a Parquet file")

    def select(self, suffixes: Collection[str]) -> Files:
        chosen = {k: [b for b in blobs if suffix(b.name) in suffixes] for k, blobs in self.files.items()}
        return {folder: blobs for folder, blobs in chosen.items() if blobs}

    def _add_folder(self, source: Path, title: str) -> None:
        root, real = os.path.join(source, ""), source.resolve()
        inside = self._skip != real and self._skip.is_relative_to(real)
        skipped = (os.path.join(source, self._skip.relative_to(real), ""),) if inside else ()
        folders: dict[str, Folder] = {}
        for path in walk(root, folders=True):
            parent, _, name = path[len(root) :].rpartition(os.sep)
            if path.startswith(skipped) or self._is_ignored(path[len(root) :]):
                continue
            if parent not in folders:
                folders[parent] = _folder([title, *parent.split(os.sep)])
                self.files.setdefault(folders[parent], [])
            if not name:
                continue
            stem = _archive_stem(name)
            if stem and os.path.isdir(os.path.join(root, parent, stem)):
                self.files[folders[parent]].append(Blob(path, path))  # It lies beside its unpacked copy.
            else:
                self._add(folders[parent], Blob(path, path), 0)

    def _is_ignored(self, path: str) -> bool:
        """Whether the path, or a folder on the way, has a name or matches a pattern to leave out."""
        return any(
            f"/{pattern}/" in f"/{clean_name(path)}/" or fnmatchcase(f"/{path}/", f"*/{pattern}/*")
            for pattern in self._ignore
        )

    def _add(self, folder: Folder, blob: Blob, depth: int) -> None:
        self._count += 1
        if self._count > MAX_FILES:
            raise UserError(f"the source is past the limit of {MAX_FILES:,} files")
        stem = _archive_stem(os.path.basename(blob.name))
        if not stem:
            self.files[folder].append(blob)
            return
        if depth == MAX_NESTING:
            raise UserError(f"{blob.name} is past the limit of {MAX_NESTING} archives, one inside another")
        for name, member in self._unpack(blob):
            if self._is_ignored(name):
                continue
            parts = name.split("/")[:-1]
            self._add(folder + _folder(parts if parts[:1] == [stem] else [stem, *parts]), member, depth + 1)

    def _unpack(self, archive: Blob) -> Iterator[tuple[str, Blob]]:
        members = self._zip_members if suffix(archive.name) == ".zip" else self._tar_members
        try:
            with progress(f"unpacking {os.path.basename(archive.name)}", None, " files") as bar:
                for member in members(archive):
                    bar.update()
                    yield member
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # Without a number, it is gzip's or bzip2's.
                raise
            raise damaged(archive, "an archive", error) from None
        except UnicodeDecodeError:
            raise UserError(f"the names in {archive.name} are not UTF-8. Unpack it first.") from None
        except RuntimeError as error:  # A password, or a compression method that Python lacks.
            cause = "it needs a password" if "password" in str(error) else error
            raise UserError(f"{archive.name} cannot be opened ({cause}). Unpack it first.") from None

    def _zip_members(self, archive: Blob) -> Iterator[tuple[str, Blob]]:
        with zipfile.ZipFile(archive.path, metadata_encoding="utf-8") as opened:  # macOS leaves it unmarked.
            members = [(name, info) for info in opened.infolist() if (name := _member_name(info.filename))]
            self._reserve(archive, sum(info.file_size for _, info in members))
            for name, info in members:
                yield (
                    name,
                    self._extract(f"{archive.name}/{name}", info.file_size, partial(opened.open, info)),
                )

    def _tar_members(self, archive: Blob) -> Iterator[tuple[str, Blob]]:
        blobs: dict[str, Blob] = {}
        links: dict[str, str] = {}
        with tarfile.open(archive.path) as tar:
            while (info := tar.next()) is not None:
                tar.members.clear()  # type: ignore[attr-defined]
                name = _member_name(info.name)
                self._reserve(archive, info.size)
                if name and info.isfile():
                    blobs[name] = self._extract(
                        f"{archive.name}/{name}", info.size, partial(tar.extractfile, info)
                    )
                elif name and (info.islnk() or info.issym()):
                    start = posixpath.dirname(name) if info.issym() else ""
                    links[name] = posixpath.normpath(posixpath.join(start, info.linkname))
            _check_tar_end(tar)
        yield from blobs.items()
        for name, target in links.items():
            if target not in blobs:
                raise UserError(
                    f"{archive.name}/{name} is a link to {target}, which is no file in the archive"
                )
            yield name, blobs[target]._replace(name=f"{archive.name}/{name}")

    def _extract(self, name: str, size: int, opener: Callable[[], IO[bytes] | None]) -> Blob:
        """A member's own name never becomes a path on disk."""
        whole = (
            suffix(name) in RECORD_SUFFIXES or posixpath.basename(name) in BARE_PICKLES or _archive_stem(name)
        )
        small = not whole and (suffix(name) in SMALL_SUFFIXES or size <= MAX_FIELD_BYTES)
        if not (small or whole):
            return Blob(name, os.devnull)
        member = opener()
        assert member is not None
        with member:
            if small:
                check_file_size(name, size)
                return self.spool.add(name, member.read(size))
            return self.spool.add_file(name, member)

    def _reserve(self, archive: Blob, size: int) -> None:
        self._unpacked += size
        if self._unpacked > MAX_UNPACKED_BYTES:
            raise UserError(f"{archive.name} unpacks past the limit of {MAX_UNPACKED_BYTES / 2**40:g} TiB")
        if size > 2**24 and size > (free := shutil.disk_usage(self.spool.folder).free):
            raise UserError(f"{archive.name} unpacks to {size:,} bytes, and --out has room for {free:,}")


def damaged(blob: Blob, kind: str, cause: object) -> UserError:
    if is_web_page(blob.path):
        return UserError(f"{blob.name} is a web page, not {kind}: its download failed. Download it again.")
    return UserError(
        f"{blob.name} is cut short, damaged, or not {kind} ({str(cause).splitlines()[0].rstrip(':')})"
    )


def clean_name(name: str) -> str:
    """One spelling for a name, whichever system wrote it."""
    return unicodedata.normalize("NFC", name.encode("utf-8", "backslashreplace").decode("utf-8"))


def _folder(parts: list[str]) -> Folder:
    return tuple(clean_name(part) for part in parts if part)


def _archive_stem(name: str) -> str | None:
    lower = name.lower()
    if not lower.endswith(ARCHIVE_SUFFIXES):
        return None
    return next(name[: -len(ending)] for ending in ARCHIVE_SUFFIXES if lower.endswith(ending))


def _member_name(name: str) -> str | None:
    """The path of a file in an archive, or None for a folder or for litter."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return None if name.endswith(("/", "\\")) or any(map(is_litter, parts)) else "/".join(parts)


def _check_tar_end(tar: tarfile.TarFile) -> None:
    """tarfile takes a cut or damaged header for the end. A true end is zeros, and passes gzip's checksum."""
    stream = tar.fileobj
    assert stream is not None
    if stream.tell() != tar.offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it has no end marker")
    while rest := stream.read(2**20):
        if rest.strip(b"\0"):
            raise tarfile.ReadError(f"there is no valid header at byte {tar.offset:,}")
