"""The data sets that `prepare` can download by name."""

import hashlib
from functools import partial
from pathlib import Path

from dist_msml.core.errors import UserError
from dist_msml.core.files import cache_dir
from dist_msml.data.fetch import fetch_file

MAX_DOWNLOAD_BYTES = 2**33

_OMNIGLOT = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
_MINI = "https://zenodo.org/records/7978538/files/mini-imagenet-cache"

DOWNLOADS = {
    "omniglot": {
        f"{_OMNIGLOT}/images_background.zip": "68d2efa1b9178cc56df9314c21c6e718",
        f"{_OMNIGLOT}/images_evaluation.zip": "6b91aef0f799c5bb55b94e3f2daec811",
    },
    "mini-imagenet": {
        f"{_MINI}-train.pkl": "ee4e80dc7b716f3ceec891d199b5277a",
        f"{_MINI}-validation.pkl": "c1145a80890b88d54a67d6e0022d53a5",
        f"{_MINI}-test.pkl": "389b6c59d348b2e1ae9610f00a5e6724",
    },
}
"""For each set, its files' addresses and MD5 sums."""

TERMS = {
    "omniglot": "Omniglot is by Brenden Lake and others, under the MIT licence.",
    "mini-imagenet": "mini-ImageNet is under ImageNet's terms: non-commercial research and education only.",
}


def download(name: str) -> list[Path]:
    """The files of a set, from the cache where they are already there."""
    paths = []
    for url, md5 in DOWNLOADS[name].items():
        paths.append(cache_dir() / "downloads" / name / url.rpartition("/")[2])
        try:
            fetch_file(url, paths[-1], partial(_fault, md5), MAX_DOWNLOAD_BYTES)
        except UserError as error:
            raise UserError(
                f"{error}\nIf you have a copy of {name}, give its files or folder in place of the name."
            ) from None
    return paths


def _fault(md5: str, path: Path) -> str | None:
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, partial(hashlib.md5, usedforsecurity=False)).hexdigest()
    return None if actual == md5 else f"has MD5 {actual}, not {md5}: it is cut short or has changed"
