"""Loads a user's own method or backbone, named as `file.py:Name` or `package.module:Name`."""

import pkgutil
import runpy
from pathlib import Path
from typing import Any

from dist_msml.core.errors import UserError


def load_plugin(address: str) -> Any:
    source, _, name = address.rpartition(":")
    if not source.endswith(".py"):
        try:
            return pkgutil.resolve_name(address)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"cannot load {address}: {error}") from None
    if not Path(source).is_file():
        raise UserError(f"cannot load {address}: there is no file {Path(source).resolve()}")
    names = runpy.run_path(source)
    if name not in names:
        raise UserError(f"{source} defines no {name}")
    return names[name]
