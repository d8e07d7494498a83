"""Remote files, through fsspec and with retries. A download is kept only once it has been checked."""

__lazy_modules__ = ["aiohttp", "fsspec", "tenacity"]

from collections.abc import Callable
from pathlib import Path

import aiohttp
import fsspec
import tenacity
from filelock import FileLock

from dist_msml.core.errors import UserError
from dist_msml.core.files import atomic_path
from dist_msml.core.workers import progress

RETRY_WAITS = (0.5, 1.0, 2.0, 4.0)
CONNECT_SECONDS, READ_SECONDS = 10, 60


class BadContentError(Exception):
    """The server answered, but not with the file."""


def fetch_bytes(url: str) -> bytes:
    """The content of a small file."""
    return _retried(url, lambda: _filesystem().cat_file(url))


def fetch_file(url: str, path: Path, fault: Callable[[Path], str | None], max_bytes: int) -> None:
    """Download to `path`, unless a sound copy is there. `fault` says what is wrong with a file."""

    def download() -> None:
        with atomic_path(path) as scratch, progress(path.name, None, "B") as bar:

            def watch(size: int | None, received: int) -> None:
                bar.total = size
                bar.update(received - bar.n)
                if received > max_bytes:
                    raise BadContentError(f"it is longer than {max_bytes:,} bytes")

            _filesystem().get_file(url, str(scratch), callback=fsspec.Callback(hooks={"watch": watch}))
            if problem := fault(scratch):
                raise BadContentError(
                    "the server sent a web page" if is_web_page(scratch) else f"it {problem}"
                )

    if path.exists() and not fault(path):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists() or fault(path):
            _retried(url, download)


def is_web_page(path: str | Path) -> bool:
    with open(path, "rb") as file:
        return file.read(512).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml"))


def _filesystem() -> "fsspec.AbstractFileSystem":
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=READ_SECONDS)
    return fsspec.filesystem("http", client_kwargs={"timeout": timeout, "trust_env": True})


def _retried[Result](url: str, request: Callable[[], Result]) -> Result:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_WAITS)),
        stop=tenacity.stop_after_attempt(len(RETRY_WAITS) + 1),
        reraise=True,
    )
    try:
        return retrying(request)
    except (BadContentError, aiohttp.ClientError, TimeoutError, FileNotFoundError) as error:
        shown, _, query = url.partition("?")  # A query may hold a token.
        tries = f" ({len(RETRY_WAITS) + 1} tries)" if _may_pass(error) else ""
        raise UserError(f"cannot download {shown}{tries}: {_cause(error).replace(query, '')}") from None


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status >= 500 or error.status in (408, 429)
    return isinstance(error, BadContentError | aiohttp.ClientError | TimeoutError)


def _cause(error: Exception) -> str:
    match error:
        case aiohttp.ClientResponseError():
            return f"HTTP {error.status} {error.message}"
        case aiohttp.ClientPayloadError():
            return "the transfer was cut short"
        case FileNotFoundError():
            return "HTTP 404 Not Found"
    return str(error) or "the server did not answer in time"
