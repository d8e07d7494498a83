"""Putting a prepared set at an fsspec address."""

import hashlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from dist_msml.core.errors import UserError
from dist_msml.core.files import cache_dir
from dist_msml.core.workers import progress
from dist_msml.data.fetch import MissingError, Remote, is_url
from dist_msml.data.manifest import MANIFEST, Manifest

PROBE = ".preparing"


def local_folder(out: str | Path) -> Path:
    """Where a set for `out` is put together."""
    if is_url(str(out)):
        return cache_dir() / "uploads" / hashlib.sha256(str(out).rstrip("/").encode()).hexdigest()[:16]
    return Path(out)


def check_writable(url: str) -> None:
    """Find out now, not after every image has been read."""
    remote = Remote(url)
    if remote.is_web:
        raise UserError(
            f"cannot write to the web address {remote.shown}. Prepare into a folder, and serve that folder."
        )

    def probe() -> None:
        _make_folder(remote)
        remote.fs.pipe_file(remote.path(PROBE), b"")

    try:
        remote.request("", probe, "write to")
    except MissingError:
        raise UserError(f"cannot write to {remote.shown}: create its bucket or repository first") from None
    _remove(remote, {PROBE})


def upload(manifest: Manifest, text: str, old: Manifest | None, scratch: Path, url: str) -> None:
    """Send the shards in `scratch`, and then the manifest. Until that arrives, an old set stays whole."""
    remote, files, old_files = Remote(url), manifest.files, old.files if old else set()
    remote.request("", partial(_make_folder, remote), "write to")
    try:
        with progress("uploading", sum((scratch / file).stat().st_size for file in files), "B") as bar:
            for file in sorted(files):
                remote.request(
                    file, partial(remote.fs.put_file, str(scratch / file), remote.path(file)), "upload"
                )
                bar.update((scratch / file).stat().st_size)
    except BaseException:
        _remove(remote, files - old_files)
        raise
    # After a failure here the manifest may have arrived all the same, so both sets of shards stay.
    remote.request(MANIFEST, partial(remote.fs.pipe_file, remote.path(MANIFEST), text.encode()), "upload")
    _remove(remote, old_files - files)


def _make_folder(remote: Remote) -> None:
    if not remote.fs.async_impl:  # Object stores have no folders, and s3fs would make a bucket.
        remote.fs.makedirs(remote.path(), exist_ok=True)


def _remove(remote: Remote, files: set[str]) -> None:
    """Files that no manifest lists do no harm, so a refusal, or a server that is gone, ends the tidying."""
    with suppress(UserError):
        for file in sorted(files):
            with suppress(MissingError):
                remote.request(file, partial(remote.fs.rm_file, remote.path(file)), "remove")
