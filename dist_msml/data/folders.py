"""Walking a user's folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from dist_msml.errors import UserError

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
}


def is_litter(name: str) -> bool:
    """Whether a file or folder of this name was left by a system rather than put there by the user."""
    return name.startswith((".", "~$")) or name.lower() in LITTER


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def walk(folder: str | Path, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Every file under `folder` that is not litter, in sorted order. Links are followed."""
    real = os.path.realpath(folder)
    if real in above:
        raise UserError(f"{folder} is a link to a folder that contains it")
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if is_litter(entry.name):
            continue
        if entry.is_dir():
            yield from walk(entry.path, (*above, real))
        elif entry.is_file() or not os.path.exists(entry.path):  # A broken link is named when it is read.
            yield entry.path
