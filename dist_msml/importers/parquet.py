"""Parquet files of encoded images and labels, as Hugging Face `datasets` writes them."""

__lazy_modules__ = ["pyarrow", "pyarrow.parquet"]

import json
from collections.abc import Iterator

import pyarrow
from pyarrow.parquet import ParquetFile

from dist_msml.core.errors import UserError, some
from dist_msml.core.workers import progress
from dist_msml.data.blobs import Blob, Spool
from dist_msml.importers import columns
from dist_msml.importers.arrays import distinct_names
from dist_msml.importers.found import Found, sets_of, with_splits
from dist_msml.importers.reading import Reading
from dist_msml.importers.sheets import cell
from dist_msml.importers.tree import Files, damaged


def read_parquet(files: Files, spool: Spool, reading: Reading) -> Found:
    found = Found("Parquet files")
    column = reading.label_column
    origins = sets_of(blob.name for blobs in files.values() for blob in blobs)
    with progress("reading Parquet", None) as bar:
        for blob, split in sorted(with_splits(files), key=lambda entry: entry[1] == "test"):
            found.read.append(blob)
            origin, unlabelled = origins[blob.name], 0
            try:
                with ParquetFile(blob.path, buffer_size=2**20, pre_buffer=False) as file:
                    if split == "test" and found.classes and column not in file.schema_arrow.names:
                        found.notes.append(f"Left out {blob.name}: it has no labels.")
                        continue
                    image = _image_column(file, blob, reading.image_column)
                    column = _label_column(file, blob, column)
                    for name, label, content in _samples(file, blob, image, column):
                        if label:
                            found.add(split, label, [spool.add(name, content)], origin)
                        unlabelled += not label
                        bar.update()
            except (pyarrow.ArrowException, OSError) as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                raise damaged(blob, "a Parquet file", error) from None
            if unlabelled:
                found.notes.append(f"Rows of {blob.name} without a label, left out: {unlabelled:,}.")
    return found


def _image_column(file: ParquetFile, blob: Blob, wanted: str | None) -> str:
    names = file.schema_arrow.names
    if wanted:
        return columns.required_column(blob.name, wanted, names)
    binary = [field.name for field in file.schema_arrow if "binary" in str(field.type)]
    if len(binary) == 1:
        return binary[0]
    if chosen := columns.known_column(binary, ("image", "img", "jpg", "png")):
        return chosen
    if not binary:
        raise UserError(f"{blob.name} has no column with the bytes of images; it has {some(names, 20)}")
    raise UserError(
        f"{blob.name} has several columns of images. Name one with --image-column: {some(binary)}."
    )


def _label_column(file: ParquetFile, blob: Blob, wanted: str | None) -> str:
    names = [field.name for field in file.schema_arrow if "binary" not in str(field.type)]
    if wanted:
        return columns.required_column(blob.name, wanted, names)
    table = file.read(names, use_threads=False).to_pydict()
    if chosen := columns.label_column({name: list(map(cell, table[name])) for name in names}, blob.name):
        return chosen
    raise UserError(
        f"{blob.name} has no column that looks like a label. Name one with --label-column: {some(names, 20)}."
    )


def _samples(file: ParquetFile, blob: Blob, images: str, labels: str) -> Iterator[tuple[str, str, bytes]]:
    """Each row's name, label and image. Hugging Face marks a row without a label by -1."""
    try:
        features = json.loads((file.schema_arrow.metadata or {})[b"huggingface"])["info"]["features"]
        names = distinct_names(features[labels]["names"])
    except (KeyError, TypeError, ValueError):
        names = {}
    batches = file.iter_batches(64, columns=[images, labels], use_threads=False)
    for row, sample in enumerate(sample for batch in batches for sample in batch.to_pylist()):
        image, label = sample[images], sample[labels]
        content = image.get("bytes") if isinstance(image, dict) else image
        if not isinstance(content, bytes):
            raise UserError(f"{blob.name}[{row}] does not hold the bytes of an image")
        if not isinstance(label, int | str | None):
            raise UserError(f"{blob.name}[{row}] has no single label, but {label!r}")
        yield f"{blob.name}[{row}]", "" if label == -1 else names.get(cell(label), cell(label)), content
