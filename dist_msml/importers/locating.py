"""From the names that a user gives to files on disk, and a name for the data set."""

import re
from collections import Counter
from pathlib import Path

from dist_msml.core.errors import UserError
from dist_msml.data.inventory import StoredClass
from dist_msml.importers.downloads import DOWNLOADS, TERMS, download
from dist_msml.importers.tree import clean_name


def locate(source: str, out: Path, notes: list[str]) -> list[Path]:
    path = Path(source).expanduser()
    # `prepare omniglot --out omniglot/x` must mean the same the second time, when that folder exists.
    only_output = path.is_dir() and all(
        out.resolve().is_relative_to(entry.resolve()) for entry in path.iterdir()
    )
    is_output = path.resolve() == out.resolve()
    if source in DOWNLOADS and (not path.exists() or is_output or only_output):
        notes.append(TERMS[source])
        return download(source)
    if not path.exists():
        raise UserError(
            f"{source} does not exist. Give files or folders, or the name {' or '.join(DOWNLOADS)}."
        )
    if is_output:
        raise UserError(f"{source} is both a source and --out. Choose another --out.")
    return [path]


def dataset_name(source: Path, classes: list[StoredClass]) -> str:
    sizes = Counter(c.split for c in classes if re.fullmatch(r"n\d{8}", c.name) and len(c.images) == 600)
    if len(classes) == 100 and sizes == {"train": 64, "val": 16, "test": 20}:
        return "mini-imagenet"
    return clean_name(source.resolve().name if source.is_dir() else source.name.partition(".")[0])
