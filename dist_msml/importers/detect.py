"""Telling which layout a source has."""

import os
import re
from pathlib import Path

from dist_msml.core.errors import UserError, some
from dist_msml.core.folders import suffix
from dist_msml.data.blobs import Blob, Spool
from dist_msml.data.images import IMAGE_SUFFIXES, other_files_note
from dist_msml.importers import benchmarks
from dist_msml.importers.arrays import is_array_file, read_arrays
from dist_msml.importers.by_list import candidate_lists, find_class_lists, not_a_list, read_listed
from dist_msml.importers.class_folders import (
    empty_folders,
    has_class_folders,
    read_class_folders,
    read_split_folders,
    split_folders,
)
from dist_msml.importers.found import Found, split_in
from dist_msml.importers.parquet import read_parquet
from dist_msml.importers.reading import Reading
from dist_msml.importers.tree import LIST_SUFFIXES, PARQUET_SUFFIXES, Files, Tree
from dist_msml.importers.unlabelled import leave_out_unlabelled
from dist_msml.importers.web_shards import find_samples, read_web_shards

STRAY_IMAGES = 20
"""Fewer images than this beside pickles or Parquet files are taken for previews."""
SHARD = re.compile(r"(?:^|[/_-])(\d{3,})(-of-\d+)?\.(tar|tar\.gz|tgz)/")


def read_source(
    sources: list[Path], spool: Spool, out: Path, reading: Reading
) -> tuple[Found, dict[str, Blob]]:
    """The classes in `sources`, and any lists of classes that lie among them, by split."""
    tree = Tree(spool, skip=out, ignore=reading.ignore)
    named = [source for source in sources if source.is_file() and suffix(source.name) in LIST_SUFFIXES]
    # Lists alone: their images lie beside them.
    tree.add_sources(list(dict.fromkeys(source.parent for source in named)) if named == sources else sources)
    found, class_lists = _read_layout(tree, {os.path.normpath(source) for source in named}, reading)
    leave_out_unlabelled(found, reading)
    if not found.classes:
        raise UserError(
            f"found no images in class folders, lists, pickles, Parquet or shards in {some(sources)}"
        )
    found.settle_sets(reading.sets)
    if reading.benchmark:
        benchmarks.by_name(reading.benchmark).apply(found)
        class_lists = {}
    _note_unused(tree, found)
    return found, class_lists


def _read_layout(tree: Tree, named: set[str], reading: Reading) -> tuple[Found, dict[str, Blob]]:
    images = tree.select(IMAGE_SUFFIXES)
    count = sum(map(len, images.values()))
    folders = has_class_folders(images)
    if count < STRAY_IMAGES and (found := _read_records(tree, reading, optional=len(images) > 1)):
        return found, {}
    if not images:
        return Found("nothing"), {}
    samples = find_samples(tree, images)
    with_fields = 2 * sum(bool(sample.fields) for sample in samples) > count
    shards = [SHARD.search(blobs[0].name) for blobs in images.values()]
    # Shards are numbered with leading zeros, which a year or a date lacks.
    in_shards = all(shards) and any(shard[1].startswith("0") for shard in shards if shard)
    if 2 * sum("cls" in sample.fields for sample in samples) > count or (with_fields and in_shards):
        return read_web_shards(tree, samples, reading), {}
    if not named and (found := benchmarks.read_own_layout(images)):
        return found, {}

    fields = {blob for sample in samples if with_fields for blob in sample.fields.values()}
    lists = candidate_lists(tree.select(LIST_SUFFIXES), named, fields)
    splits = split_folders(images)
    if splits and folders and not (named or reading.label_column):
        # The folders give both class and split. A train.csv beside them is what they were made from.
        lists = [(blob, split) for blob, split in lists if not split_in(os.path.basename(blob.name))]
    if found := read_listed(lists, images, reading, bool(named), folders):
        return found, {}
    if with_fields and (reading.label_column or not folders):
        return read_web_shards(tree, samples, reading), {}
    if column := reading.label_column or reading.image_column:
        raise UserError(f"there is no list of these images, in which to look for the column '{column}'")
    if not folders and (sheets := [blob for blob, _ in lists if suffix(blob.name) in (".csv", ".tsv")]):
        raise not_a_list(sheets[0])
    if in_shards and not reading.class_level:
        _check_not_shards(images)
    found = read_split_folders(splits, reading) if splits else read_class_folders(images, reading)
    found.empty = empty_folders(tree.files, images, found)
    return found, find_class_lists(lists if named or not splits else [], found, bool(named), tree.spool)


def _read_records(tree: Tree, reading: Reading, optional: bool) -> Found | None:
    """Images inside Parquet files or arrays. Beside a few class folders, such files may be another tool's."""
    arrays = {f: kept for f, blobs in tree.files.items() if (kept := list(filter(is_array_file, blobs)))}
    try:
        if files := tree.select(PARQUET_SUFFIXES):
            return read_parquet(files, tree.spool, reading)
        return read_arrays(arrays, tree.spool) if arrays else None
    except UserError:
        if optional:
            return None
        raise


def _check_not_shards(images: Files) -> None:
    name = next(iter(images.values()))[0].name
    if re.search(r"0000\.(tar|tar\.gz|tgz)/[^/]*$", name):
        raise UserError(
            f"{os.path.dirname(name)} is named like a WebDataset shard, but its samples have no .cls file or "
            "other label. Put a list such as filename,label among the sources; or, if each archive is one "
            "class, add --class-level 1."
        )


def _note_unused(tree: Tree, found: Found) -> None:
    used = {id(blob) for blob in found.read}
    used.update(id(blob) for c in found.classes.values() for blob in c.images)
    unused = [blob.name for blobs in tree.files.values() for blob in blobs if id(blob) not in used]
    if images := [name for name in unused if suffix(name) in IMAGE_SUFFIXES]:
        found.notes.append(f"Images left out, as they are in no class ({len(images):,}): {some(images)}")
    if found.empty:
        found.notes.append(f"Folders without images ({len(found.empty):,}): {some(found.empty)}")
    found.notes += other_files_note(unused)
