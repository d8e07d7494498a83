"""A list as rows of cells, whether it is delimited text, `path label` lines, JSON or JSON Lines."""

__lazy_modules__ = ["chardet"]

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import chardet

from dist_msml.core.errors import UserError
from dist_msml.core.folders import suffix
from dist_msml.data.blobs import Blob
from dist_msml.data.images import IMAGE_SUFFIXES
from dist_msml.importers.found import SPLIT_NAMES
from dist_msml.importers.tree import JSON_SUFFIXES, clean_name

Line = tuple[int, list[str]]
"""The number of a line or a record, and its cells."""

_PATH_FIRST = re.compile(rf"(?i)(\D.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})|\S+)\s+(.+)")


def read_text(blob: Blob) -> str:
    content = blob.read()
    found = chardet.detect(content, max_bytes=len(content) + 1, prefer_superset=True)
    return content.decode(found["encoding"] or "utf-8", "backslashreplace")


def sheets(blob: Blob) -> list[Iterator[Line]]:
    """The ways to cut a list into cells, each without its empty rows. The caller sees which makes sense."""
    text = read_text(blob)
    if suffix(blob.name) in JSON_SUFFIXES:
        return [_json_lines(parse_json(blob, text))]
    return [*(_delimited(blob, text, delimiter) for delimiter in ",;\t|"), _spaced(text)]


def parse_json(blob: Blob, text: str) -> Any:
    try:
        if suffix(blob.name) == ".json":
            return json.loads(text)
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 30) : error.pos + 30]
        raise UserError(f"{blob.name} is not valid JSON: {error.msg}, near {near!r}") from None


def cell(value: object) -> str:
    """A value as text. A list of one stands for its item."""
    if isinstance(value, list) and len(value) == 1:
        return cell(value[0])
    return "" if value is None else clean_name(str(value).lstrip("\ufeff").strip())


def _delimited(blob: Blob, text: str, delimiter: str) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell(value) for value in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{blob.name}, line {reader.line_num}: {error}") from None


def _spaced(text: str) -> Iterator[Line]:
    """`path label`. Either may hold spaces; several numbers after the path are several cells."""
    for number, line in enumerate(map(cell, text.splitlines()), 1):
        if match := _PATH_FIRST.fullmatch(line):
            path, rest = match.groups()
            numbers = re.fullmatch(r"[-\d.\s]+", rest)
            yield number, [path.strip('"'), *(rest.split() if numbers else [rest.strip('"')])]
        elif line:
            yield number, [line]


def _json_lines(content: Any) -> Iterator[Line]:
    records = _records(content)
    header = list(dict.fromkeys(key for record in records for key in record))
    yield 0, header
    for number, record in enumerate(records, 1):
        yield number, [cell(record.get(key)) for key in header]


def _records(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return [record for item in content if (record := _record(item))]
    if not isinstance(content, dict) or not content:
        return []
    if not all(isinstance(value, list) for value in content.values()) and "annotations" not in content:
        if all(suffix(key) in IMAGE_SUFFIXES for key in content):
            return [{"file": k, **(v if isinstance(v, dict) else {"label": v})} for k, v in content.items()]
        content = {key: value for key, value in content.items() if isinstance(value, list)}
    if {"image_names", "image_labels"} <= content.keys():  # Chen et al., "A Closer Look"
        files, labels = content["image_names"], content["image_labels"]
        names = {str(i): name for i, name in enumerate(content.get("label_names", []))}
        names = names if names.keys() >= set(map(str, labels)) else {}
        labels = [names.get(str(label), label) for label in labels]
        padded = labels + [None] * len(files) if len(labels) <= len(files) else [None] * len(files)
        return [{"file": file, "label": label} for file, label in zip(files, padded, strict=False)]
    if "annotations" in content:
        return _coco(content)
    if all(key.lower() in SPLIT_NAMES for key in content):
        return [{**record, "split": key} for key, part in content.items() for record in _records(part)]
    with_files = [k for k, v in content.items() if v and suffix(str(v[0])) in IMAGE_SUFFIXES]
    if len(with_files) == 1 and len({len(column) for column in content.values()}) == 1:  # By column.
        return [dict(zip(content, row, strict=True)) for row in zip(*content.values(), strict=True)]
    if len(content) == 1:
        return _records(*content.values())
    return [{"file": file, "label": label} for label, files in content.items() for file in files]


def _record(item: Any) -> dict[str, Any]:
    if isinstance(item, list):  # [path, label], or CoOp's [path, number, name]
        return {"file": item[0], "label": item[-1]} if len(item) in (2, 3) else {}
    return item if isinstance(item, dict) else {"file": item}


def _coco(content: dict[str, Any]) -> list[dict[str, Any]]:
    """As iNaturalist has it: `images`, `categories`, and `annotations` that pair them."""
    try:
        files = {image["id"]: image["file_name"] for image in content["images"]}
        names = {category["id"]: category["name"] for category in content["categories"]}
        return [
            {"file": files[a["image_id"]], "label": names[a["category_id"]]} for a in content["annotations"]
        ]
    except (KeyError, TypeError):
        return _records(content["annotations"])
