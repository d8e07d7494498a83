"""Telling which layout a source has."""

import os
from dataclasses import dataclass
from pathlib import Path

from dist_msml.core.errors import UserError, some
from dist_msml.core.folders import suffix
from dist_msml.data.blobs import Blob, Spool
from dist_msml.data.images import IMAGE_SUFFIXES, other_files_note
from dist_msml.importers.class_folders import read_class_folders, read_omniglot, read_split_folders
from dist_msml.importers.found import SPLIT_WORDS, Found, with_splits
from dist_msml.importers.lists import Table, find_table, read_tables
from dist_msml.importers.parquet import read_parquet
from dist_msml.importers.pickles import read_pickles
from dist_msml.importers.tree import LIST_SUFFIXES, PARQUET_SUFFIXES, PICKLE_SUFFIXES, Files, Tree
from dist_msml.importers.web_shards import read_web_shards

STRAY_IMAGES = 20
"""Fewer images than this beside pickles or Parquet files are taken for previews."""


@dataclass(frozen=True)
class Reading:
    """The options that choose between readings of a source."""

    class_level: int | None = None


def read_source(
    sources: list[Path], spool: Spool, out: Path, reading: Reading
) -> tuple[Found, dict[str, Blob]]:
    """The classes in `sources`, and any lists of classes that lie among them, by split."""
    tree = Tree(spool, skip=out)
    named = [source for source in sources if source.is_file() and suffix(source.name) in LIST_SUFFIXES]
    for source in sources:
        tree.add_source(source)
    if named == sources:  # Lists alone: their images lie beside them.
        tree = Tree(spool, skip=out)
        for folder in dict.fromkeys(source.parent for source in named):
            tree.add_source(folder)
    found, class_lists = _read_layout(
        tree, {os.path.normpath(source) for source in named}, reading.class_level
    )
    if not found.classes:
        raise UserError(
            f"found no images in class folders, lists, pickles, Parquet or shards in {some(sources)}"
        )
    _note_unused(tree, found)
    return found, class_lists


def _read_layout(tree: Tree, named: set[str], class_level: int | None) -> tuple[Found, dict[str, Blob]]:
    images = tree.select(IMAGE_SUFFIXES)
    count = sum(map(len, images.values()))
    labels = tree.select({".cls"})
    if count < STRAY_IMAGES and (files := tree.select(PARQUET_SUFFIXES)):
        return read_parquet(files, tree.spool), {}
    if count < STRAY_IMAGES and (files := tree.select(PICKLE_SUFFIXES)):
        return read_pickles(files, tree.spool), {}
    if 2 * sum(map(len, labels.values())) > count:
        return read_web_shards(tree, images, labels), {}
    if not images:
        return Found("nothing"), {}
    if not named and (found := read_split_folders(images, class_level) or read_omniglot(images)):
        return found, {}
    tables, class_lists = _sort_lists(tree.select(LIST_SUFFIXES), named, images)
    if tables:
        found = read_tables(tables, images)
    else:
        found = read_split_folders(images, class_level) or read_class_folders(images, class_level)
    found.read += class_lists.values()
    return found, class_lists


def _sort_lists(files: Files, named: set[str], images: Files) -> tuple[list[Table], dict[str, Blob]]:
    """Tell lists of images and lists of classes from each other, and from text that has no bearing."""
    tables, class_lists, unknown = [], {}, []
    for path, (blob, split) in {os.path.normpath(b.name): (b, s) for b, s in with_splits(files)}.items():
        if named and path not in named:
            continue
        if not named and not split:
            unknown += [blob] if suffix(path) != ".txt" else []
        elif table := find_table(blob, split):
            tables.append(table)
        elif split and len(images) > 1 and (named or _is_split_list(path)):
            class_lists[split] = blob
        elif named or suffix(path) != ".txt":
            raise _no_header(blob)
    for blob in class_lists.values() if tables else ():
        if suffix(blob.name) != ".txt":
            raise _no_header(blob)
    tables = tables or _label_tables(unknown, images)
    return tables, {} if tables else class_lists


def _is_split_list(path: str) -> bool:
    return Path(path).stem.lower().removesuffix("_classes") in SPLIT_WORDS


def _label_tables(blobs: list[Blob], images: Files) -> list[Table]:
    """Of lists whose names say nothing, those that label the images."""
    if len(images) == 1:  # There are no class folders to fall back on.
        tables = [table for blob in blobs if (table := find_table(blob, None))]
        if blobs and not tables:
            raise _no_header(blobs[0])
        return tables
    # Beside class folders, a list of a few images is a note or an export.
    count = sum(map(len, images.values()))
    long = [blob for blob in blobs if 2 * len(blob.read().splitlines()) > count]
    return [table for blob in long if (table := find_table(blob, None))]


def _no_header(blob: Blob) -> UserError:
    return UserError(f"{blob.name} needs a header that names two columns, such as filename,label")


def _note_unused(tree: Tree, found: Found) -> None:
    used = {id(blob) for blob in found.read}
    used.update(id(blob) for c in found.classes.values() for blob in c.images)
    unused = [blob.name for blobs in tree.files.values() for blob in blobs if id(blob) not in used]
    if images := [name for name in unused if suffix(name) in IMAGE_SUFFIXES]:
        found.notes.append(f"Images left out, as they are in no class ({len(images):,}): {some(images)}")
    found.notes += other_files_note(unused)
