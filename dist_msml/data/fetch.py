"""HTTP with retries. A download is kept only once it has been checked."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import requests
from filelock import FileLock

from dist_msml.core.errors import UserError
from dist_msml.core.files import atomic_path
from dist_msml.core.workers import progress

RETRY_WAITS = (0.5, 1.0, 2.0, 4.0)
TIMEOUT = (10, 60)
MAX_MANIFEST_BYTES = 2**28

Result = TypeVar("Result")


class BadContentError(Exception):
    """The server answered, but not with the file."""


def fetch_bytes(url: str) -> bytes:
    """The content of a small file."""

    def receive(response: requests.Response) -> bytes:
        content = bytearray()
        for chunk in response.iter_content(2**20):
            content += chunk
            if len(content) > MAX_MANIFEST_BYTES:
                raise BadContentError(f"it is longer than {MAX_MANIFEST_BYTES:,} bytes")
        return bytes(content)

    return _get(url, receive)


def fetch_file(url: str, path: Path, fault: Callable[[Path], str | None], max_bytes: int) -> None:
    """Download to `path`, unless a sound copy is there. `fault` says what is wrong with a file."""

    def receive(response: requests.Response) -> None:
        length = response.headers.get("Content-Length", "")
        total = int(length) if length.isdigit() else None
        with atomic_path(path) as scratch, progress(path.name, total, "B") as bar:
            with scratch.open("wb") as file:
                for chunk in response.iter_content(2**20):
                    bar.update(file.write(chunk))
                    if file.tell() > max_bytes:
                        raise BadContentError(f"it is longer than {max_bytes:,} bytes")
            if problem := fault(scratch):
                raise BadContentError(
                    "the server sent a web page" if is_web_page(scratch) else f"it {problem}"
                )

    if path.exists() and not fault(path):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists() or fault(path):
            _get(url, receive)


def is_web_page(path: str | Path) -> bool:
    with open(path, "rb") as file:
        return file.read(512).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml"))


def _get[Result](url: str, receive: Callable[[requests.Response], Result]) -> Result:
    shown = url.partition("?")[0]  # A query may hold a token.
    for wait in (*RETRY_WAITS, 0):
        try:
            with requests.get(url, stream=True, timeout=TIMEOUT) as response:
                if response.ok:
                    return receive(response)
                cause = f"HTTP {response.status_code} {response.reason}"
                if response.status_code < 500 and response.status_code not in (408, 429):
                    raise UserError(f"cannot download {shown}: {cause}")
        except BadContentError as error:
            cause = str(error)
        except requests.exceptions.ChunkedEncodingError:
            cause = "the transfer was cut short"
        except requests.RequestException as error:
            cause = str(error).replace(url[len(shown) :], "")
        time.sleep(wait)
    raise UserError(f"cannot download {shown} ({len(RETRY_WAITS) + 1} tries): {cause}")
