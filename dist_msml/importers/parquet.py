"""Parquet files of encoded images and labels, as Hugging Face `datasets` writes them."""

import json
from collections.abc import Iterator
from typing import Any

from dist_msml.core.errors import UserError, some
from dist_msml.core.workers import progress
from dist_msml.data.blobs import Blob, Spool
from dist_msml.importers.found import Found, with_splits
from dist_msml.importers.lists import LABEL_HEADERS
from dist_msml.importers.tree import Files, damaged

IMAGE_COLUMNS = ("image", "img", "jpg", "png")
LABEL_COLUMNS = (*LABEL_HEADERS, "fine_label", "class_name", "cls")


def read_parquet(files: Files, spool: Spool) -> Found:
    import pyarrow

    found = Found("Parquet files")
    with progress("reading Parquet", None) as bar:
        for blob, split in with_splits(files):
            found.read.append(blob)
            try:
                for name, label, content in _samples(blob):
                    found.images(split, label).append(spool.add(name, content))
                    bar.update()
            except (pyarrow.ArrowException, OSError) as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                raise damaged(blob, "a Parquet file", error) from None
    return found


def _samples(blob: Blob) -> Iterator[tuple[str, str, bytes]]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(blob.path, buffer_size=2**20, pre_buffer=False) as file:
        columns = {name.lower(): name for name in file.schema_arrow.names}
        images, labels = (
            next((columns[name] for name in names if name in columns), None)
            for names in (IMAGE_COLUMNS, LABEL_COLUMNS)
        )
        if images is None or labels is None:
            raise UserError(f"{blob.name} needs the columns image and label; it has {some(columns.values())}")
        names = _label_names(file.schema_arrow.metadata, labels)
        batches = file.iter_batches(64, columns=[images, labels], use_threads=False)
        for row, sample in enumerate(sample for batch in batches for sample in batch.to_pylist()):
            image, label = sample[images], sample[labels]
            content = image.get("bytes") if isinstance(image, dict) else image
            if not isinstance(content, bytes):
                raise UserError(f"{blob.name}[{row}] does not hold the bytes of an image")
            if not isinstance(label, int | str) or label in (-1, ""):
                raise UserError(f"{blob.name}[{row}] has no single label, but {label!r}")
            yield f"{blob.name}[{row}]", names.get(label, str(label)), content


def _label_names(metadata: dict[bytes, bytes] | None, column: str) -> dict[Any, str]:
    try:
        names = json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]["names"]
    except (KeyError, TypeError, ValueError):
        return {}
    # ImageNet has two classes called "crane". Such names get their label, so that they stay two.
    distinct = len(set(names)) == len(names)
    return {i: name if distinct else f"{name} ({i})" for i, name in enumerate(names)}
