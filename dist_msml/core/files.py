"""Files that are whole or absent, whenever the process dies."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move it into place once it is written and on disk."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise named(error, path, scratch) from None
    finally:
        scratch.unlink(missing_ok=True)


def named(error: OSError, path: Path, scratch: Path | None = None) -> OSError:
    """A write that fails, as on a full disk, names no file. This one names `path`."""
    if error.errno and error.filename in (None, str(scratch)):
        return OSError(error.errno, error.strerror, str(path))
    return error


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_dir() -> Path:
    """Where downloads and decoded images are kept between runs. It is safe to delete."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dist-msml"
    return Path(os.environ.get("DIST_MSML_CACHE") or default)
