"""WebDataset shards: `<key>.jpg`, with its label in `<key>.cls` or another field."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dist_msml.core.errors import UserError, some
from dist_msml.core.folders import suffix
from dist_msml.data.blobs import Blob
from dist_msml.data.images import IMAGE_SUFFIXES
from dist_msml.data.manifest import MANIFEST, parse_manifest
from dist_msml.importers import columns
from dist_msml.importers.found import (
    CONTAINER,
    NUMBERED_PART,
    Found,
    innermost_split,
    sets_of,
    shared_depth,
    without_split,
)
from dist_msml.importers.reading import Reading
from dist_msml.importers.sheets import cell, parse_json
from dist_msml.importers.tree import MAX_FIELD_BYTES, Files, Folder, Tree


class Sample(NamedTuple):
    folder: Folder
    key: str
    image: Blob
    fields: dict[str, Blob]
    """The files beside the image that share its key, by the rest of their names."""


def find_samples(tree: Tree, images: Files) -> list[Sample]:
    """Every image, with its fields. Keys may hold dots, so the longest that has any field counts."""
    samples = []
    for folder, blobs in images.items():
        fields: dict[str, dict[str, Blob]] = defaultdict(dict)
        for blob in tree.files[folder]:
            for key in _keys(blob) if suffix(blob.name) not in IMAGE_SUFFIXES else ():
                fields[key][blob.name[len(key) + 1 :]] = blob
        for blob in blobs:
            key = next((key for key in _keys(blob) if key in fields), blob.name) if fields else blob.name
            samples.append(Sample(folder, key, blob, fields.get(key, {})))
    return samples


def _keys(blob: Blob) -> Iterator[str]:
    key, extension = os.path.splitext(blob.name)
    while extension:
        yield key
        key, extension = os.path.splitext(key)


def read_web_shards(tree: Tree, samples: list[Sample], reading: Reading) -> Found:
    found = Found("WebDataset shards")
    names = _prepared_names(tree, found, len(samples))
    samples = _one_image_each(samples, reading.image_column)
    labels = _labels(samples, reading.label_column)
    folders = {sample.folder for sample in samples}
    # A lone shard has only its own name to tell its split.
    depth = min(shared_depth(folders), min(map(len, folders)) - 1)
    splits = {folder: innermost_split(folder[depth:]) for folder in folders}
    withheld = all(
        x in ("", "-1") for s, x in zip(samples, labels, strict=True) if splits[s.folder] == "test"
    )
    origins = sets_of(map(_shard, samples))
    unpaired = []
    for sample, label in zip(samples, labels, strict=True):
        found.read += sample.fields.values()
        if label == "-1" or (withheld and splits[sample.folder] == "test"):
            continue
        if not label:
            unpaired.append(f"{sample.image.name} has no label")
        found.add(splits[sample.folder], names.get(label, label), [sample.image], origins[_shard(sample)])
    used = set(found.read)
    unpaired += [
        f"{b.name} has no image" for bs in tree.select({".cls"}).values() for b in bs if b not in used
    ]
    if unpaired:
        raise UserError("each sample needs one image and one label:\n  " + some(unpaired, 10, "\n  "))
    return found


def _shard(sample: Sample) -> str:
    shard, is_tar, _ = sample.image.name.rpartition(".tar/")
    return f"{shard}.tar" if is_tar else os.path.dirname(sample.image.name)


def _one_image_each(samples: list[Sample], wanted: str | None) -> list[Sample]:
    def field(sample: Sample) -> str:
        return sample.image.name[len(sample.key) + 1 :] or suffix(sample.image.name)[1:]

    if wanted:
        if chosen := [sample for sample in samples if field(sample) == wanted.lstrip(".")]:
            return chosen
        raise columns.no_such_column(samples[0].key, wanted, sorted(set(map(field, samples))))
    first: dict[str, Sample] = {}
    for sample in samples:
        if (twin := first.setdefault(sample.key, sample)).image.name != sample.image.name:
            raise UserError(
                f"the sample {sample.key} has several images. Say which to take: "
                f"--image-column {field(twin)} or --image-column {field(sample)}."
            )
    return samples


def _labels(samples: list[Sample], wanted: str | None) -> list[str]:
    """A field is a column, and so is each entry of a JSON field."""
    usual = not wanted and any("cls" in sample.fields for sample in samples)
    table: dict[str, list[str]] = defaultdict(lambda: [""] * len(samples))
    for at, sample in enumerate(samples):
        for name, blob in sample.fields.items():
            if usual and name != "cls":
                continue
            content = blob.read()
            if suffix(blob.name) == ".json":
                value = parse_json(blob, content.decode("utf-8-sig", "replace"))
                for key, entry in _entries(value, name):
                    table[key][at] = cell(entry)
            elif len(content) <= MAX_FIELD_BYTES and b"\0" not in content:
                table[name.removesuffix(".txt")][at] = cell(content.decode("utf-8", "backslashreplace"))
    where = os.path.dirname(samples[0].image.name)
    if not wanted and not any(map(columns.is_usual, table)):
        wanted = _field_like_the_folders(samples, table)
    if wanted:
        if not (chosen := columns.chosen_column(list(table), wanted.removesuffix(".txt"))):
            raise columns.no_such_column(where, wanted, list(table))
    elif not (chosen := columns.label_column(table, where)):
        raise UserError(
            f"the samples in {where} have no .cls file, and no other field that looks like a label. "
            f"Name one with --label-column: {some(map(repr, table), 20)}."
        )
    return table[chosen]


def _field_like_the_folders(samples: list[Sample], table: dict[str, list[str]]) -> str | None:
    """Where the samples lie in what may be class folders, a field must agree with them, or be chosen."""
    folders = [sample.folder[-1] if sample.folder else "" for sample in samples]
    named = {
        f for f in set(folders) if NUMBERED_PART.fullmatch(f) or not CONTAINER.fullmatch(without_split(f))
    }
    places = {
        (tuple(re.findall(r"^.*\.(?:tar|tar\.gz|tgz)/", sample.image.name)), folder)
        for sample, folder in zip(samples, folders, strict=True)
        if folder in named
    }
    if len(places) == len({archive for archive, _ in places}):  # No archive has several.
        return None
    if field := next((name for name in table if columns.same_groups(table[name], folders)), None):
        return field
    endings = sorted({name for sample in samples for name in sample.fields})
    ignore = " ".join(f"--ignore {shlex.quote(f'*.{ending}')}" for ending in endings)
    readings = [f"{ignore} takes the {len(named):,} folders, such as {some(map(repr, sorted(named)[:3]))}"]
    readings += [
        f"--label-column {shlex.quote(name)} takes that field's {len(set(values)):,} labels"
        for name, values in table.items()
        if all(values) and len(set(values)) > 1
    ]
    raise UserError(
        "the folders and the files beside the images label them differently. Say which is right:\n  "
        + some(readings, 8, "\n  ")
    )


def _entries(value: object, name: str, prefix: str = "") -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict):
        yield name, value
        return
    for key, entry in value.items():
        yield from _entries(entry, prefix + key, f"{prefix}{key}.")


def _prepared_names(tree: Tree, found: Found, count: int) -> dict[str, str]:
    """Where the shards are a prepared data set, take its class names, name and rotations too."""
    blobs = [b for blobs in tree.select({".json"}).values() for b in blobs if b.name.endswith(MANIFEST)]
    manifest = None
    with suppress(UserError):  # Another tool's manifest.
        manifest = parse_manifest(blobs[0].read(), blobs[0].name) if len(blobs) == 1 else None
    if manifest is None:
        return {}
    if count != (listed := sum(shard.count for shard in manifest.shards)):
        raise UserError(f"{blobs[0].name} lists {listed:,} images, and the shards hold {count:,}")
    found.name, found.rotations = manifest.name, manifest.rotations
    found.read += blobs
    classes = [c for split in manifest.splits.values() for c in split.classes]
    return {str(label): c.name for label, c in enumerate(classes)}
