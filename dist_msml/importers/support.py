"""The labelled images that a classifier is adapted to, read as `prepare` reads a source."""

import argparse
import os
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from dist_msml.core.errors import UserError, say, some
from dist_msml.data.blobs import Blob, Spool
from dist_msml.importers.detect import read_source
from dist_msml.importers.reading import Reading, add_reading_options


def read_support(source: Path, reading: Reading | None = None) -> dict[str, list[Blob]]:
    """The images of each class, from all splits."""
    if not source.exists():
        raise UserError(f"{source} is not a folder or a file: give the labelled images, as for `prepare`")
    with tempfile.TemporaryDirectory() as scratch, closing(Spool(Path(scratch))) as spool:
        found, _ = read_source([source], spool, Path(scratch), reading or Reading())
        # `prepare` can do without these. A classifier would lack a class, or examples, that its user expects.
        if found.loose:
            names = some(os.path.basename(blob.name) for blob in found.loose)
            raise UserError(
                f"{source} has images in no class's folder: {names}. "
                "Put each labelled image in a folder named after its class."
            )
        if found.empty:
            raise UserError(f"there are no images in {some(found.empty)}: every class needs at least one")
        for note in found.notes:
            say(note)
        classes: dict[str, list[Blob]] = {}
        for c in found.classes.values():
            images = (blob if blob.size is None else blob._replace(content=blob.read()) for blob in c.images)
            classes.setdefault(c.name, []).extend(images)
    return classes


def read_with_options(source: Path, options: str | Sequence[str]) -> dict[str, list[Blob]]:
    """For the Python API, which takes the options that a message advises just as they are written."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    add_reading_options(parser)
    try:
        parsed = parser.parse_args(shlex.split(options) if isinstance(options, str) else options)
    except (argparse.ArgumentError, ValueError) as error:
        raise UserError(f"options: {error}") from None
    try:
        return read_support(source, Reading.take(vars(parsed)))
    except UserError as error:
        if " --" not in str(error):
            raise
        raise UserError(f'{error}\nIn Python, give an option as options="--...".') from None
