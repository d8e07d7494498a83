"""From lists of images, and lists of classes, to classes."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from itertools import chain

from dist_msml.core.errors import UserError, some
from dist_msml.core.folders import suffix
from dist_msml.data.blobs import Blob
from dist_msml.data.images import IMAGE_SUFFIXES
from dist_msml.importers import columns
from dist_msml.importers.found import (
    SPLIT_NAMES,
    UNLABELLED,
    Found,
    class_part,
    is_numbered,
    sets_of,
    shared_depth,
    split_in,
)
from dist_msml.importers.reading import Reading
from dist_msml.importers.sheets import cell, parse_json, read_text
from dist_msml.importers.tables import Row, Table, first_columns
from dist_msml.importers.tree import JSON_SUFFIXES, Files, Folder, clean_name

TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--", "\0\u200b\u00ad")


def choose_labels(tables: list[Table], wanted: str | None, guess: bool) -> None:
    """Give each table its label column. A competition's test part gets none."""
    if wanted:
        for table in tables:
            table.label = columns.chosen_column(table.header, wanted)
        if tables and not any(table.label for table in tables):
            raise columns.no_such_column(tables[0].blob.name, wanted, tables[0].header)
        return
    tests = [set(table.header) for table in tables if table.split == "test"]
    taken: list[str] = []
    for table in sorted(tables, key=lambda table: (not table.label, -len(table.header))):
        if not table.label and guess:
            table.join_one_hot()
        if not table.label:
            others = table.others()
            # What the test part withholds is the label.
            withheld = next((set(others) - test for test in tests if test < set(table.header)), set(others))
            others = {name: values for name, values in others.items() if name in withheld}
            table.label = next((name for name in taken if name in others), None)
            # An only column is the label even where no value repeats, as in a one-shot support set.
            only = next(iter(others)) if len(others) == 1 else ""
            sure = only.isdigit() or (
                guess and not taken and not columns.NO_LABEL.fullmatch(columns.plain(only))
            )
            if not table.label and sure:
                table.label = only
            elif not table.label:
                table.label = columns.label_column(others, table.blob.name, guess and not taken)
        taken += [table.label] if table.label else []


def read_tables(tables: list[Table], index: "ImageIndex", reading: Reading) -> Found:
    """A table without a label column takes each image's label from its folder."""
    found = Found(f"images listed in {some(os.path.basename(table.blob.name) for table in tables)}")
    listed: dict[Blob, tuple[str | None, str]] = {}
    missing: list[str] = []
    spellings: dict[str, str] = {}
    origins = sets_of(table.blob.name for table in tables)
    repeats = 0
    for table in tables:
        found.read.append(table.blob)
        if not table.lines:
            raise UserError(f"{table.blob.name} lists no images")
        entries = []
        for row in _labelled(table, found, reading.keep):
            matches = index.find(row, table.blob)
            where = f"{table.blob.name}, line {row.line}"
            if len(matches) > 1:
                raise UserError(f"{where}: {row.file} could be any of {some(b.name for b in matches)}")
            if matches:
                entries.append((row, matches[0]))
            elif {row.label, *re.split(r"[/\\]", row.file)}.isdisjoint(reading.ignore):
                missing.append(f"{row.file} ({where})")
        labels = [spellings.setdefault(_as_seen(row.label), row.label) for row, _ in entries]
        folders = [index.folder_label(blob) for _, blob in entries]
        # Numbers often start again in each list. The folders that they stand for name the classes better.
        numbers = all(map(is_numbered, set(labels))) and len(set(folders)) > 1
        if not table.label or (numbers and columns.same_groups(labels, folders)):
            labels = folders
        # A list that names no split leaves that to the folders, if they put every image in one.
        splits = [row.split or index.folder_split(blob) for row, blob in entries]
        if all(splits) and len(set(splits)) > 1:
            entries = [(row._replace(split=s), blob) for (row, blob), s in zip(entries, splits, strict=True)]
        for (row, blob), label in zip(entries, labels, strict=True):
            if blob not in listed:
                listed[blob] = (row.split, label)
                found.add(row.split, label, [blob], origins[table.blob.name])
            elif listed[blob] == (row.split, label):
                repeats += 1
            else:
                raise UserError(
                    f"{table.blob.name}, line {row.line}: {blob.name} is already listed, "
                    "in another class or split"
                )
    if missing:
        raise UserError(
            f"{len(missing):,} of the listed images cannot be found:\n  " + some(missing, 10, "\n  ")
        )
    if repeats:
        found.notes.append(f"Rows that repeat an earlier row, and were taken once: {repeats:,}.")
    return found


def _as_seen(label: str) -> str:
    """A label without the differences that a word processor makes, or that nobody can see."""
    return " ".join(label.translate(TYPOGRAPHY).split())


def _labelled(table: Table, found: Found, keep: Collection[str]) -> list[Row]:
    """The rows, but for those marked as having no label, and for a test part whose labels are withheld."""
    rows = list(table.rows())
    if not table.label:
        return rows
    labels = {row.label for row in rows}
    marks = {label for label in labels if UNLABELLED.fullmatch(label) or label in ("NaN", "nan", "#N/A")}
    marks |= {"-1"} if labels != {"-1", "1"} else set()
    marks -= set(keep)
    withheld = {row.label for row in rows if row.split == "test"} <= {"", "?", "-1"}
    kept = [row for row in rows if row.label not in marks and not (withheld and row.split == "test")]
    for row in kept:
        if not row.label:
            raise UserError(f"{table.blob.name}, line {row.line}: the label is empty")
        if re.fullmatch(r"\[.*, .*\]", row.label):
            raise UserError(f"{table.blob.name}, line {row.line}: {row.label} is more than one label")
    if len(kept) < len(rows):
        found.notes.append(f"Rows of {table.blob.name} without a label, left out: {len(rows) - len(kept):,}.")
    return kept


def read_class_list(blob: Blob, known: Collection[str]) -> list[str]:
    """A class on each line or in the first column, under an optional header; or in JSON."""
    if suffix(blob.name) not in JSON_SUFFIXES:
        return first_columns(blob, known)
    content = parse_json(blob, read_text(blob))
    if isinstance(content, dict) and isinstance(roots := content.get("class_roots"), list):  # easyfsl
        folders = [re.split(r"[/\\]", cell(root).rstrip("/\\"))[-1] for root in roots]
        content = folders if set(folders) <= set(known) else content.get("class_names", folders)
    elif isinstance(content, dict):
        name = columns.known_column(list(content), ("classnames", "classes", "labels"))
        content = content[name] if name else list(content)
    if not isinstance(content, list):
        raise UserError(f"{blob.name} is JSON, but holds no list of classes")
    return [cell(name) for name in content]


class ImageIndex:
    """Finds a listed file by its name, with as many of its folders as the list gives."""

    def __init__(self, images: Files) -> None:
        depth = shared_depth(images)
        self._places: dict[Blob, tuple[str | None, str]] = {}
        self._folder_names = set(chain.from_iterable(images))
        self._by_stem: dict[str, list[tuple[Folder, Blob]]] = defaultdict(list)
        for folder, blobs in images.items():
            inner = tuple(name for part in folder[depth:] for name in part.split("/"))
            place = next(filter(None, map(split_in, inner)), None), "/".join(class_part(inner))
            self._places.update(dict.fromkeys(blobs, place))
            for blob in blobs:
                self._by_stem[_stem(clean_name(os.path.basename(blob.name)))].append((inner, blob))
        # Names such as 1.jpg recur in every class. Their last two folders tell them apart without a search.
        self._by_folder: dict[tuple[str, ...], list[tuple[Folder, Blob]]] = defaultdict(list)
        for stem, entries in self._by_stem.items():
            for entry in entries if len(entries) > 1 else ():
                for tail in {entry[0][-1:], entry[0][-2:]}:
                    self._by_folder[(*tail, stem)].append(entry)

    def is_image(self, name: str) -> bool:
        return name not in self._folder_names and _stem(re.split(r"[/\\]", name)[-1]) in self._by_stem

    def folder_label(self, blob: Blob) -> str:
        return self._places[blob][1]

    def folder_split(self, blob: Blob) -> str | None:
        return self._places[blob][0]

    def find(self, row: Row, source: Blob) -> list[Blob]:
        *parents, name = [p for p in re.split(r"[/\\]", row.file) if p not in ("", ".", "..")] or [""]
        stem = _stem(name)
        entries = self._by_stem.get(stem, [])
        if len(entries) > 1:
            tails = [parents[-2:], parents[-1:]] if parents else [[row.label]]
            entries = next(filter(None, (self._by_folder.get((*tail, stem)) for tail in tails)), entries)
        # Folders outside those that tell the images apart may differ: lists come from other machines.
        matches = [
            (folder, blob)
            for folder, blob in entries
            if all(a == b for a, b in zip(reversed(folder), reversed(parents), strict=False))
            and (suffix(name) not in IMAGE_SUFFIXES or suffix(name) == suffix(blob.name))
        ]
        beside = os.path.join(os.path.dirname(source.name), "")
        if len(matches) > 1:
            matches = [m for m in matches if m[1].name.startswith(beside)] or matches
            # A list for no split labels the training part, where a competition numbers both parts alike.
            words = {word for word, split in SPLIT_NAMES.items() if split == (row.split or "train")}
            matches = [
                m for m in matches if words & set(re.split(r"[\W_]", "/".join(m[0]).lower()))
            ] or matches
            matches = [m for m in matches if clean_name(os.path.basename(m[1].name)) == name] or matches
        return [blob for _, blob in matches]


def _stem(name: str) -> str:
    stem, extension = os.path.splitext(name.lower())
    return stem if extension in IMAGE_SUFFIXES else stem + extension
