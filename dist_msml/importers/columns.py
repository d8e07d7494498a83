"""Which column holds the image and which the label: one rule for lists, Parquet files and shards."""

import re
import shlex
from collections.abc import Hashable, Mapping, Sequence

from dist_msml.core.errors import UserError, some

# In order of preference, in lower case and without separators.
FILE_HEADERS = (
    *("filename", "filepath", "imagepath", "imgpath", "path", "imagename", "file", "image", "img"),
    *("imageid", "id"),
)
LABEL_HEADERS = ("label", "cls", "finelabel", "classname", "class", "labels", "labelname", "classid", "wnid")
LIKELY_LABEL_HEADERS = ("target", "category", "categoryid", "species", "breed")
SPLIT_HEADERS = ("split", "subset", "set", "partition")
#: What tools record about an image, and is never its class.
NO_LABEL = re.compile(
    r"(original|image|img)?(width|height|size)|(x|y)(min|max)|unnamed:?\d*|index|k?fold|status|errormessage"
    r"|url|key|exif|sha256|md5|licen[cs]e|date|usage|caption|prompt|description|text|"
)


def plain(header: str) -> str:
    return re.sub(r"[\s_.#-]", "", header.lower())


def known_column(headers: Sequence[str], known: Sequence[str]) -> str | None:
    names = {plain(header): header for header in reversed(headers)}
    return next((names[name] for name in known if name in names), None)


def chosen_column(headers: Sequence[str], name: str) -> str | None:
    """The column that the user means."""
    return name if name in headers else known_column(headers, [plain(name)])


def no_such_column(where: str, name: str, headers: Sequence[str]) -> UserError:
    return UserError(f"{where} has no column '{name}'. It has {some(map(repr, headers), 20)}.")


def required_column(where: str, name: str, headers: Sequence[str]) -> str:
    if chosen := chosen_column(headers, name):
        return chosen
    raise no_such_column(where, name, headers)


def is_usual(header: str) -> bool:
    """Whether a column's name says that it is the label. Anything may have a category."""
    return plain(header) in (*LABEL_HEADERS, *LIKELY_LABEL_HEADERS) and plain(header) != "category"


def same_groups(first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
    """Whether two labellings of the same images differ only in what they call the classes."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def label_column(columns: Mapping[str, Sequence[str]], where: str, guess: bool = True) -> str | None:
    """The column that a usual name points to; or, with `guess`, the only one that could be a class."""
    if name := known_column(list(columns), LABEL_HEADERS):
        return name
    names = [name for name in columns if plain(name) in LIKELY_LABEL_HEADERS]
    if not names and guess:
        names = [name for name in columns if not NO_LABEL.fullmatch(plain(name))]
        # Captions and serial numbers hardly repeat.
        names = [name for name in names if 1 < len(set(columns[name])) <= 0.75 * len(columns[name])]
    if not all(same_groups(columns[names[0]], columns[name]) for name in names[1:]):
        readings = (
            f"--label-column {shlex.quote(name)} gives {len(set(columns[name])):,} classes, such as "
            f"{some(map(repr, list(dict.fromkeys(columns[name]))[:3]))}"
            for name in names
        )
        raise UserError(
            f"{where} has several columns that could be the label:\n  " + some(readings, 8, "\n  ")
        )
    return names[0] if names else None
