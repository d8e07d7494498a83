"""Which of the text and JSON files in a source label its images, and whether they or the folders decide."""

import os
import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from dist_msml.core.errors import UserError, some
from dist_msml.core.folders import suffix
from dist_msml.data.blobs import Blob, Spool
from dist_msml.importers import columns
from dist_msml.importers.found import NUMBERED_PART, SPLIT_NAMES, Found, split_in, with_splits
from dist_msml.importers.lists import ImageIndex, choose_labels, read_class_list, read_tables
from dist_msml.importers.reading import Reading
from dist_msml.importers.sheets import parse_json, read_text
from dist_msml.importers.tables import Table, find_table
from dist_msml.importers.tree import Files

Listed = list[tuple[Blob, str | None]]


def candidate_lists(files: Files, named: Collection[str], fields: Collection[Blob]) -> Listed:
    """The lists that the user named; or else all, but for submission forms and each image's own fields."""
    lists = {os.path.normpath(blob.name): (blob, split) for blob, split in with_splits(files)}
    if named:
        return [entry for path, entry in lists.items() if path in named]
    return [e for e in lists.values() if e[0] not in fields and "submission" not in _name(e[0]).lower()]


def read_listed(lists: Listed, images: Files, reading: Reading, named: bool, folders: bool) -> Found | None:
    """The classes that `lists` give, or None if they give none. `folders`: there are class folders."""
    chosen = named or bool(reading.label_column)
    if folders and not chosen:  # Then an ordinary text file is a note.
        lists = [(blob, split) for blob, split in lists if split or suffix(blob.name) != ".txt"]
    if not lists:
        return None
    index = ImageIndex(images)
    count = sum(map(len, images.values()))

    def is_image(name: str) -> bool:
        # Beside class folders, a column of numbers is a log's steps sooner than the names of images.
        return index.is_image(name) and not (folders and name.isdigit())

    tables, others = [], []
    for blob, split in lists:
        essential = named or (not folders and _is_split_list(blob))
        try:
            table = find_table(blob, split, is_image, reading.image_column)
        except UserError:
            if essential or _is_split_list(blob) or _name(blob).startswith("metadata."):
                raise
            continue
        least = count if folders and not (split or named) else 0
        if table and ((essential and not folders) or _is_of_these_images(table, index, least)):
            tables.append(table)
        elif essential and split:
            others.append(blob)
    wanted = reading.image_column
    if wanted and tables and not any(columns.chosen_column(table.header, wanted) for table in tables):
        raise columns.no_such_column(tables[0].blob.name, wanted, tables[0].header)
    choose_labels(tables, reading.label_column, guess=named or not folders)
    if folders:
        tables = [t for t in tables if t.label or split_in(_name(t.blob)) or t.split_column or named]
        tables = tables if chosen else _beside_folders(tables, index)
        labelled = tables
    else:
        labelled = [table for table in tables if table.label]
        parts = {folder[-1] for folder in images if folder and NUMBERED_PART.fullmatch(folder[-1])}
        if len(parts) > 1 and not chosen:
            guessed = [t for t in labelled if not (columns.is_usual(t.label or "") or _is_split_list(t.blob))]
            _beside_folders(guessed, index)
    if not labelled:
        if tables:
            raise UserError(
                f"{tables[0].blob.name} lists images, but none of its columns looks like a label. "
                f"Name one with --label-column: {some(map(repr, tables[0].header), 20)}."
            )
        return None
    for blob in others:
        if suffix(blob.name) != ".txt" or named:
            raise not_a_list(blob)
    found = read_tables(labelled, index, reading)
    for table in tables:
        if not table.label and not folders:
            if table.split in ("train", "val") and len(table.header) > 1:
                raise columns.no_such_column(table.blob.name, labelled[0].label or "", table.header)
            found.read.append(table.blob)
            found.notes.append(f"Left out {table.blob.name}: it has no labels.")
    return found


def _is_of_these_images(table: Table, index: ImageIndex, count: int) -> bool:
    """A list of other files has no bearing. Nor has one of under half of `count` images: it is a note."""
    files = table.column(table.file)
    return 2 * len(files) > count and any(index.is_image(file) or file.isdigit() for file in files)


def _beside_folders(tables: list[Table], index: ImageIndex) -> list[Table]:
    """The tables that add a split to the class folders. One that contradicts the folders is refused."""
    kept = []
    for table in tables:
        pairs = [(row, found[0]) for row in table.rows() if len(found := index.find(row, table.blob)) == 1]
        labels, folders = [row.label for row, _ in pairs], [index.folder_label(blob) for _, blob in pairs]
        beside = {os.path.dirname(blob.name) for _, blob in pairs} == {os.path.dirname(table.blob.name)}
        if table.label and len(set(folders)) == 1 and not beside:  # That folder is one data set of several.
            kept.append(table)
            continue
        innermost = [folder.rpartition("/")[2] for folder in folders]
        if table.label and not any(columns.same_groups(labels, names) for names in (folders, innermost)):
            # A column that repeats the folders' names shows that they are the classes.
            label = table.label
            table.label = None
            if not any(set(values) == set(innermost) for values in table.others().values()):
                raise UserError(
                    f"the folders and {table.blob.name} label the images differently. Say which is right:\n"
                    f"  --ignore {shlex.quote(_name(table.blob))} takes the {len(set(folders)):,} folders, "
                    f"such as {some(map(repr, sorted(set(folders))[:3]))}\n"
                    f"  --label-column {shlex.quote(label)} takes that column's {len(set(labels)):,} labels, "
                    f"such as {some(map(repr, sorted(set(labels))[:3]))}"
                )
        if split_in(_name(table.blob)) or table.split_column:
            kept.append(table)
    return kept


def find_class_lists(lists: Listed, found: Found, named: bool, spool: Spool) -> dict[str, Blob]:
    """The lists of classes among `lists`, by split."""
    known = {name for _, name in found.classes}
    class_lists: dict[str, Blob] = {}
    for blob, split in lists:
        if parts := _splits_in_json(blob, known):
            class_lists |= {s: spool.add(f"{blob.name}[{s}]", text.encode()) for s, text in parts.items()}
        elif split and (named or (_is_split_list(blob) and known & set(read_class_list(blob, known)))):
            class_lists[split] = blob
        elif named:
            raise not_a_list(blob)
        else:
            continue
        found.read.append(blob)
    return class_lists


def _splits_in_json(blob: Blob, known: set[str]) -> dict[str, str]:
    """`{"train": [class, ...], ...}`, as a class on each line for each split."""
    if suffix(blob.name) == ".json":
        with suppress(UserError, AttributeError, KeyError, TypeError):
            parts = {SPLIT_NAMES[k.lower()]: v for k, v in parse_json(blob, read_text(blob)).items()}
            if all(known & set(map(str, names)) for names in parts.values()):
                return {split: "\n".join(map(str, names)) for split, names in parts.items()}
    return {}


def not_a_list(blob: Blob) -> UserError:
    return UserError(
        f"{blob.name} needs a header such as filename,label, or a column that names the images beside it"
    )


def _is_split_list(blob: Blob) -> bool:
    return Path(blob.name).stem.lower().removesuffix("_classes") in SPLIT_NAMES


def _name(blob: Blob) -> str:
    return os.path.basename(blob.name)
