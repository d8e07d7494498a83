"""Finding the header and the columns of a list of images, and reading a list of classes."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from dist_msml.core.errors import UserError, some
from dist_msml.core.folders import suffix
from dist_msml.data.blobs import Blob
from dist_msml.data.images import IMAGE_SUFFIXES
from dist_msml.importers import columns
from dist_msml.importers.columns import FILE_HEADERS, LABEL_HEADERS, known_column, plain
from dist_msml.importers.found import SPLIT_NAMES
from dist_msml.importers.sheets import Line, sheets

HEADER_SEARCH_ROWS = 20
SAMPLE_ROWS = 60


class Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str | None


@dataclass
class Table:
    """A list of images. Where it has no header, its columns are called 1, 2 and so on."""

    blob: Blob
    split: str | None
    header: list[str]
    lines: list[Line]
    file: str
    label: str | None = None

    def column(self, name: str) -> list[str]:
        at = self.header.index(name)
        return [cells[at] if at < len(cells) else "" for _, cells in self.lines]

    @property
    def split_column(self) -> str | None:
        name = known_column(self.header, columns.SPLIT_HEADERS)
        return name if name and any(v.lower() in SPLIT_NAMES for v in self.column(name)) else None

    def others(self) -> dict[str, list[str]]:
        """The columns that may hold the label."""
        taken = ("", self.file, self.split_column)
        return {name: self.column(name) for name in self.header if name not in taken}

    def join_one_hot(self) -> None:
        """A column for each class, with a single 1 in each row, becomes one column of labels."""
        others = self.others()
        rows = [[_whole(value) for value in row] for row in zip(*others.values(), strict=True)]
        if len(others) > 2 and all(row.count("1") == 1 == len(row) - row.count("0") for row in rows):
            names, self.label = list(others), "label"
            self.header = ["label", *self.header]
            self.lines = [(n, [names[r.index("1")], *c]) for (n, c), r in zip(self.lines, rows, strict=True)]

    def rows(self) -> Iterator[Row]:
        self._check_widths()
        empty = [""] * len(self.lines)
        labels, splits = (self.column(name) if name else empty for name in (self.label, self.split_column))
        for (line, _), file, label, split in zip(
            self.lines, self.column(self.file), labels, splits, strict=True
        ):
            where = f"{self.blob.name}, line {line}"
            if not file:
                raise UserError(f"{where}: the file name is empty")
            if "\n" in label:
                raise UserError(f"{where}: the label runs over several lines. Close its quotation mark.")
            if splits is not empty and split.lower() not in SPLIT_NAMES:
                raise UserError(f"{where}: the split '{split}' is not train, val or test")
            yield Row(line, file, _whole(label), SPLIT_NAMES.get(split.lower(), self.split))

    def _check_widths(self) -> None:
        """A comma in a cell without quotes cuts the cell short, and moves those after it."""
        width = len(self.header)
        usual = max(width, _usual_width(self.lines))
        for line, cells in self.lines:
            if any(cells[width:]) or (len(cells) > usual and self.label != self.header[-1]):
                raise UserError(
                    f"{self.blob.name}, line {line} has {len(cells)} cells for {width} columns: "
                    f"{some(map(repr, cells), 8)}. Put a cell that holds the separator in double quotes."
                )


def find_table(
    blob: Blob, split: str | None, is_image: Callable[[str], bool], file: str | None
) -> Table | None:
    """`blob` as a list of images, if a column names some. `is_image` knows names without an extension."""
    found = []
    for sheet in sheets(blob):
        sample = list(islice(sheet, SAMPLE_ROWS))
        if place := _find_header(sample, is_image, file):
            found.append((place, sample, sheet))
    if not found:
        return None
    # With the wrong separator a whole line is one cell.
    (start, header, file), sample, sheet = max(found, key=lambda option: len(option[0][1]) > 1)
    if "probability" in map(plain, header):  # What `predict` printed.
        return None
    again = sample[start - 1][1] if start else None  # The header recurs where lists were joined.
    lines = [line for line in chain(sample[start:], sheet) if line[1] != again]
    return Table(blob, split, header, lines, file, known_column(header, LABEL_HEADERS))


def _find_header(
    sample: list[Line], is_image: Callable[[str], bool], file: str | None
) -> tuple[int, list[str], str] | None:
    """Where the rows start, the names of the columns, and the column of the images."""

    def certainty(value: str) -> int:
        return 2 if suffix(value) in IMAGE_SUFFIXES else int(is_image(value))

    rows = [cells for _, cells in sample]
    top, width = rows[:HEADER_SEARCH_ROWS], _usual_width(sample)
    known = [plain(file), *FILE_HEADERS] if file and not file.isdigit() else FILE_HEADERS
    first = next((i for i, cells in enumerate(top) if any(map(certainty, cells))), None)
    start = next((i + 1 for i in reversed(range(len(top[:first]))) if known_column(top[i], known)), 0)
    if not start and first and sum(map(bool, top[first - 1])) >= max(2, width - 1):
        start = first
    if start:
        header = rows[start - 1]
        header = header[: max(i for i, name in enumerate(header) if name) + 1]
    elif first is not None:
        start, header = first, [str(i + 1) for i in range(width)]
    else:
        return None
    if file and (chosen := columns.chosen_column(header, file)):
        return start, header, chosen

    def fitness(at: int) -> tuple[int, int]:
        values = [cells[at] for cells in rows[start:] if at < len(cells)]
        name = plain(header[at])
        rank = len(FILE_HEADERS) - FILE_HEADERS.index(name) if name in FILE_HEADERS else 0
        if not rank and all(map(str.isdigit, values)) and (name.isdigit() or len(set(values)) < len(values)):
            return 0, 0  # Numbers that are labels or places, and by chance also names of images.
        return (sorted(map(certainty, values))[len(values) // 2] if values else 0), rank

    best = max(range(len(header)), key=fitness)
    return (start, header, header[best]) if any(fitness(best)) else None


def _usual_width(lines: list[Line]) -> int:
    return max(Counter(len(cells) for _, cells in lines).most_common(1), default=(0, 0))[0]


def _whole(value: str) -> str:
    """3.0 is 3: pandas and MXNet write whole numbers so."""
    return value.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", value) else value


def first_columns(blob: Blob, known: Collection[str]) -> list[str]:
    """Of the ways to cut a list into cells, the first column that names the most of `known`."""
    readings = [[cells[0] for _, cells in sheet] for sheet in sheets(blob)]
    names = max(readings, key=lambda names: sum(name in known for name in names))
    titles = (*LABEL_HEADERS, *columns.LIKELY_LABEL_HEADERS, "classes", "name")
    start = next((i for i, name in enumerate(names) if name in known or plain(name) in titles), 0)
    return (
        names[start + 1 :] if names and names[start] not in known and plain(names[start]) in titles else names
    )
