"""A report replaces a report, and never a file of the user's that has the same name."""

from collections.abc import Iterable
from pathlib import Path

from dist_msml.core.errors import UserError
from dist_msml.core.files import write_text

SIGNATURE = "Written by dist-msml report, which replaces it."
#: CSV has no comments, so a comparison's is known by how its header starts.
CSV_SIGNATURE = "data,method,runs,transductive,untrained,"


def check_replaceable(paths: Iterable[Path], signature: str = SIGNATURE) -> None:
    for path in paths:
        mark = CSV_SIGNATURE if path.suffix == ".csv" else signature
        if path.exists() and mark.encode() not in path.read_bytes():
            raise UserError(f"{path} exists, and is not from an earlier report: choose another --out")


def write_signed(texts: dict[Path, str], signature: str = SIGNATURE) -> None:
    check_replaceable(texts, signature)
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        comments = {".csv": "", ".tex": f"% {signature}\n"}
        write_text(path, text + comments.get(path.suffix, f"\n<!-- {signature} -->\n"))
