"""Remote files, through fsspec and with retries. A download is kept only once it has been checked."""

__lazy_modules__ = ["aiohttp", "fsspec"]

import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import aiohttp
import fsspec
from filelock import FileLock

from dist_msml.core.errors import UserError
from dist_msml.core.files import atomic_path
from dist_msml.core.workers import progress

RETRY_WAITS = (0.5, 1.0, 2.0, 4.0)
CONNECT_SECONDS, READ_SECONDS = 10, 60
CONNECTIONS = 64


class BadContentError(Exception):
    """The server answered, but not with the file."""


class MissingError(UserError):
    """The server says that it has no such file."""


class Remote:
    """A folder, or a single file, at any fsspec address."""

    def __init__(self, url: str) -> None:
        self.shown, self.is_web = shown(url), url.lower().startswith(("http://", "https://"))
        protocol, _, rest = url.partition("://")
        address, mark, query = rest.partition("?") if self.is_web else (rest, "", "")
        try:
            self.fs, root = fsspec.url_to_fs(f"{protocol.lower()}://{address}", **_options(protocol.lower()))
        except Exception as error:  # An unknown protocol, its package not installed, or a failed login.
            raise UserError(f"cannot open {self.shown}: {error}") from None
        self._root, self._query = root.rstrip("/"), mark + query

    def path(self, file: str = "") -> str:
        return (f"{self._root}/{file}" if file else self._root) + self._query

    def read(self, file: str, start: int | None = None, end: int | None = None) -> bytes:
        """One try, for use within `request`. A web server that ignores the range gives the whole file."""
        exact = {} if self.fs.async_impl else {"cache_type": "none"}  # or it reads megabytes ahead
        try:
            return self.fs.cat_file(self.path(file), start=start, end=end, **exact)
        except ValueError:  # how fsspec refuses such a reply
            if not (self.is_web and start):
                raise
            return self.read(file)

    def read_ranges[Result](
        self, ranges: Sequence[tuple[str, int, int]], accept: Callable[[int, bytes], Result]
    ) -> list[Result]:
        """`accept(i, reply)` for each (file, start, end), read all at once. It may raise BadContentError."""
        replies: dict[int, bytes | Exception] = {}
        if self.fs.async_impl and ranges:  # The first tries cost half as much this way as from threads.
            paths, starts, ends = map(list, zip(*((self.path(f), *span) for f, *span in ranges), strict=True))
            replies.update(enumerate(self.fs.cat_ranges(paths, starts, ends, batch_size=CONNECTIONS)))

        def attempt(i: int) -> Result:
            reply = replies.pop(i) if i in replies else self.read(*ranges[i])
            if isinstance(reply, ValueError):
                reply = self.read(*ranges[i])
            if isinstance(reply, Exception):
                raise reply
            return accept(i, reply)

        results = {}
        for i, reply in replies.items():
            with suppress(BadContentError):
                if not isinstance(reply, Exception):
                    results[i] = accept(i, reply)
        left = [i for i in range(len(ranges)) if i not in results]
        again = concurrently(lambda i: self.request(ranges[i][0], partial(attempt, i)), left)
        results.update(zip(left, again, strict=True))
        return [results[i] for i in range(len(ranges))]

    def size(self, file: str) -> int | None:
        """None where the server does not tell."""

        def ask() -> int | None:
            try:
                return self.fs.info(self.path(file))["size"]
            except FileNotFoundError as error:  # which fsspec makes of any failure over HTTP
                raise (self.is_web and error.__cause__) or error from None

        return self.request(file, ask)

    def download(self, file: str, path: Path, fault: Callable[[Path], str | None], max_bytes: int) -> None:
        """Download to `path`, unless a sound copy is there. `fault` says what is wrong with a file."""

        def receive() -> None:
            with atomic_path(path) as scratch, progress(path.name, None, "B") as bar:

                def watch(size: int | None, received: int) -> None:
                    bar.total = size
                    bar.update(received - bar.n)
                    if received > max_bytes:
                        raise BadContentError(f"it is longer than {max_bytes:,} bytes")

                self.fs.get_file(self.path(file), str(scratch), callback=fsspec.Callback(hooks={"": watch}))
                if problem := fault(scratch):
                    raise BadContentError(
                        "the server sent a web page" if is_web_page(scratch) else f"it {problem}"
                    )

        if path.exists() and not fault(path):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists() or fault(path):
                for abandoned in path.parent.glob(f".{path.name}.*.partial"):
                    abandoned.unlink(missing_ok=True)
                self.request(file, receive)

    def request[Result](self, file: str, attempt: Callable[[], Result], verb: str = "download") -> Result:
        """Call `attempt` until it works or cannot, and then say why in a UserError."""
        import tenacity  # Local data is read without it.

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_WAITS)),
            stop=tenacity.stop_after_attempt(len(RETRY_WAITS) + 1),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except Exception as error:  # Each file system has errors of its own.
            missing = isinstance(error, FileNotFoundError) or getattr(error, "status", None) == 404
            cause = f"it is missing{' (HTTP 404)' * self.is_web}" if missing else _cause(error)
            tries = f" ({len(RETRY_WAITS) + 1} tries)" if _may_pass(error) else ""
            where = f"{self.shown}/{file}" if file else self.shown
            kind = MissingError if missing else UserError
            raise kind(f"cannot {verb} {where}{tries}: {cause}") from None


def is_url(location: str) -> bool:
    return re.match(r"[\w+.:-]+://", location) is not None


def shown(text: str) -> str:
    """Without the passwords and the queries of its addresses, as a query may hold a token."""
    return re.sub(r"(://)(?:[^/\s]*:[^/\s]*@)?([^?\s]*)\S*", r"\1\2", text).rstrip("/")


def concurrently[Job, Result](function: Callable[[Job], Result], jobs: Iterable[Job]) -> list[Result]:
    """For requests, which mostly wait. They are served in the order in which they are made."""
    return list(_connections().map(function, jobs))


def fetch_file(url: str, path: Path, fault: Callable[[Path], str | None], max_bytes: int) -> None:
    Remote(url).download("", path, fault, max_bytes)


def is_web_page(path: str | Path) -> bool:
    with open(path, "rb") as file:
        return file.read(512).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml"))


@cache
def _connections() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CONNECTIONS)


def _options(protocol: str) -> dict[str, Any]:
    """Ours, under whatever the user has set in fsspec's configuration."""
    ours: dict[str, dict[str, Any]] = {}
    if protocol in ("http", "https"):
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=READ_SECONDS)
        ours["client_kwargs"] = {"timeout": timeout, "trust_env": True}
        ours["headers"] = {"Accept-Encoding": "identity"}  # Ranges and sizes are those of the file itself.
    elif protocol in ("s3", "s3a"):
        ours["config_kwargs"] = {"max_pool_connections": CONNECTIONS}
    theirs = fsspec.config.conf.get(protocol, {})
    return {key: values | theirs.get(key, {}) for key, values in ours.items()}


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status >= 500 or error.status in (408, 429)
    return isinstance(error, BadContentError | aiohttp.ClientError | ConnectionError | TimeoutError)


def _cause(error: Exception) -> str:
    match error:
        case aiohttp.ClientResponseError():
            return f"HTTP {error.status} {error.message}"
        case aiohttp.ClientPayloadError():
            return "the transfer was cut short"
        case TimeoutError():
            return "the server did not answer in time"
    return shown(str(error)) or type(error).__name__
