"""Lists of images with their labels, and lists of classes, as people and spreadsheets save them."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from dist_msml.core.errors import UserError, some
from dist_msml.core.folders import suffix
from dist_msml.data.blobs import Blob
from dist_msml.data.images import IMAGE_SUFFIXES
from dist_msml.importers.found import SPLIT_WORDS, Found, shared_depth
from dist_msml.importers.tree import Files, Folder, clean_name

# Headers in order of preference, in lower case and without separators.
FILE_HEADERS = ("filename", "filepath", "imagepath", "path", "imagename", "file", "image", "imageid", "id")
LABEL_HEADERS = ("label", "classname", "class", "labels", "category", "classid", "wnid", "species")
SPLIT_HEADERS = ("split", "subset", "set", "partition")
DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20


class Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str | None


class Table(NamedTuple):
    """A list of images whose header has been found."""

    blob: Blob
    split: str | None
    delimiter: str
    header_line: int
    columns: tuple[int, int, int | None]
    """Of the file, the label and, if there is one, the split."""

    def rows(self) -> Iterator[Row]:
        for line, cells in _cells(self.blob, _text(self.blob), self.delimiter):
            if line <= self.header_line:
                continue
            file, label, split = (cells[i] if i is not None and i < len(cells) else "" for i in self.columns)
            if _header(file) in FILE_HEADERS and _header(label) in LABEL_HEADERS:
                continue  # The header again, where lists were joined.
            if not file or not label:
                raise UserError(
                    f"{self.blob.name}, line {line}: the {'label' if file else 'file name'} is empty"
                )
            if self.columns[2] is not None and split.lower() not in SPLIT_WORDS:
                raise UserError(
                    f"{self.blob.name}, line {line}: the split '{split}' is not train, val or test"
                )
            yield Row(line, file, label, SPLIT_WORDS.get(split.lower(), self.split))


def find_table(blob: Blob, split: str | None) -> Table | None:
    """`blob` as a list of images, if it has a header with a file column and a label column."""
    text = _text(blob)
    for delimiter in DELIMITERS:
        for line, cells in islice(_cells(blob, text, delimiter), HEADER_SEARCH_ROWS):
            names = [_header(cell) for cell in cells]
            file, label, part = (
                next((names.index(header) for header in headers if header in names), None)
                for headers in (FILE_HEADERS, LABEL_HEADERS, SPLIT_HEADERS)
            )
            if file is not None and label is not None and "probability" not in names:  # Not predictions.
                return Table(blob, split, delimiter, line, (file, label, part))
    return None


def read_tables(tables: list[Table], images: Files) -> Found:
    found = Found(f"images listed in {some(os.path.basename(table.blob.name) for table in tables)}")
    index = _ImageIndex(images)
    listed: dict[Blob, list[Blob]] = {}
    missing: list[str] = []
    repeats = 0
    for table in tables:
        found.read.append(table.blob)
        before = len(listed) + len(missing) + repeats
        for row in table.rows():
            matches = index.find(row)
            where = f"{table.blob.name}, line {row.line}"
            if len(matches) > 1:
                raise UserError(f"{where}: {row.file} could be any of {some(b.name for b in matches)}")
            members = found.images(row.split, row.label)
            if not matches:
                missing.append(f"{row.file} ({where})")
            elif matches[0] not in listed:
                listed[matches[0]] = members
                members.append(matches[0])
            elif listed[matches[0]] is members:
                repeats += 1
            else:
                raise UserError(f"{where}: {matches[0].name} is already listed, in another class or split")
        if len(listed) + len(missing) + repeats == before:
            raise UserError(f"{table.blob.name} lists no images")
    if missing:
        raise UserError(
            f"{len(missing):,} of the listed images cannot be found:\n  " + some(missing, 10, "\n  ")
        )
    if repeats:
        found.notes.append(f"Rows that repeat an earlier row, and were taken once: {repeats:,}.")
    return found


def read_class_list(blob: Blob, known: Collection[str]) -> list[str]:
    """A class on each line, or in the first column, under an optional header."""
    text = _text(blob)
    readings = [[cells[0] for _, cells in _cells(blob, text, delimiter)] for delimiter in sorted(DELIMITERS)]
    names = max(readings, key=lambda names: sum(name in known for name in names))
    if names and names[0] not in known and _header(names[0]) in (*LABEL_HEADERS, "classes", "name"):
        return names[1:]
    return names


class _ImageIndex:
    """Finds a listed file by its name, with as many of its folders as the list gives."""

    def __init__(self, images: Files) -> None:
        depth = shared_depth(images)
        self._by_stem: dict[str, list[tuple[Folder, Blob]]] = defaultdict(list)
        for folder, blobs in images.items():
            inner = folder[depth:]
            for blob in blobs:
                self._by_stem[_stem(clean_name(os.path.basename(blob.name)))].append((inner, blob))
        # Names such as 1.jpg recur in every class. Their last two folders tell them apart without a search.
        self._by_folder: dict[tuple[str, ...], list[tuple[Folder, Blob]]] = defaultdict(list)
        for stem, entries in self._by_stem.items():
            for entry in entries if len(entries) > 1 else ():
                for tail in {entry[0][-1:], entry[0][-2:]}:
                    self._by_folder[(*tail, stem)].append(entry)

    def find(self, row: Row) -> list[Blob]:
        *parents, name = [p for p in re.split(r"[/\\]", row.file) if p not in ("", ".", "..")] or [""]
        stem = _stem(name)
        entries = self._by_stem.get(stem, [])
        if len(entries) > 1:
            splits = [[word] for word, split in SPLIT_WORDS.items() if split == row.split]
            tails = [parents[-2:], parents[-1:]] if parents else [[row.label], *splits]
            entries = next(filter(None, (self._by_folder.get((*tail, stem)) for tail in tails)), entries)
        # Folders outside those that tell the images apart may differ: lists come from other machines.
        matches = [
            blob
            for folder, blob in entries
            if all(a == b for a, b in zip(reversed(folder), reversed(parents), strict=False))
            and (suffix(name) not in IMAGE_SUFFIXES or suffix(name) == suffix(blob.name))
        ]
        if len(matches) > 1:
            return [blob for blob in matches if clean_name(os.path.basename(blob.name)) == name] or matches
        return matches


def _stem(name: str) -> str:
    stem, extension = os.path.splitext(name.lower())
    return stem if extension in IMAGE_SUFFIXES else stem + extension


def _text(blob: Blob) -> str:
    try:
        return blob.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{blob.name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _cells(blob: Blob, text: str, delimiter: str) -> Iterable[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [clean_name(cell.strip().lstrip("\ufeff")) for cell in cells]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{blob.name}, line {reader.line_num}: {error}") from None


def _header(cell: str) -> str:
    return re.sub(r"[\s_.-]", "", cell.lower())
