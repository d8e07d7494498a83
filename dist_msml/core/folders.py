"""Walking a user's folders."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from dist_msml.core.errors import UserError

LITTER = {
    "__macosx",
    "__pycache__",
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "icon\r",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "recycler",
    "#recycle",
    "#snapshot",
    "@recycle",
    "@recently-snapshot",
    "@__thumb",
    "_vti_cnf",
    "albumartsmall.jpg",
    "node_modules",
    "lightning_logs",
    "mlruns",
    "wandb",
}
#: Files that mark their folder as a program's: a virtual environment, a cache, a training run.
MARKS = ({"pyvenv.cfg"}, {"CACHEDIR.TAG"}, {"config.yaml", "metrics.jsonl"})
OWN_SHARD = re.compile(r"(train|val|test)-[0-9a-f]{8}-\d{6}\.tar")


def is_prepared(folder: str | Path) -> bool:
    """Whether `prepare` made this folder. Its shards are copies of images, and must not pass for classes."""
    return os.path.isfile(os.path.join(folder, "manifest.json")) and any(
        map(OWN_SHARD.fullmatch, os.listdir(folder))
    )


def is_litter(name: str) -> bool:
    """Whether a file or folder of this name was left by a system rather than put there by the user."""
    return name.startswith((".", "~$")) or name.lower() in LITTER


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def walk(folder: str | Path, above: tuple[str, ...] = (), folders: bool = False) -> Iterator[str]:
    """Every file under `folder` but litter and inner prepared sets, in sorted order. Links are followed.

    With `folders`, each folder comes too, with a slash at its end.
    """
    real = os.path.realpath(folder)
    if real in above:
        raise UserError(f"{folder} is a link to a folder that contains it")
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    names = {entry.name for entry in entries}
    if above and any(mark <= names for mark in MARKS):
        return
    if folders:
        yield os.path.join(folder, "")
    for entry in entries:
        if is_litter(entry.name):
            continue
        if entry.is_dir():
            if not is_prepared(entry.path):
                yield from walk(entry.path, (*above, real), folders)
        elif entry.is_file() or not os.path.exists(entry.path):  # A broken link is named when it is read.
            yield entry.path
