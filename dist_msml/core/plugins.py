"""Loads a user's own method or backbone, named as `file.py:Name` or `package.module:Name`."""

import ast
import functools
import hashlib
import pkgutil
import runpy
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dist_msml.core.errors import UserError


def is_plugin(name: str) -> bool:
    """Whether the name of a backbone or method is the address of a user's own code."""
    return ":" in name and not name.startswith(("timm:", "hf-hub:"))


def load_plugin(address: str) -> Any:
    source, _, name = address.rpartition(":")
    if not source.endswith(".py"):
        try:
            return pkgutil.resolve_name(address)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"cannot load {address}: {error}") from None
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"cannot load {address}: there is no file {path}")
    names = _run(path, path.read_bytes())
    if name not in names:
        raise UserError(f"{source} defines no {name}")
    return names[name]


@functools.cache
def _run(path: Path, _content: bytes) -> dict[str, Any]:
    return runpy.run_path(str(path))


def code_hash(names: Iterable[str]) -> str | None:
    """Of the plug-ins among these names, wherever their files lie. None if there are none."""
    sources = [source for name in names if is_plugin(name) for source in plugin_sources(name)]
    return hashlib.sha256(b"\0".join(sources)).hexdigest() if sources else None


@functools.cache
def own_code_hash(*parts: str) -> str:
    """Of these parts of this package, or of all of it."""
    folders = [Path(__file__).parent.parent / part for part in parts or ("",)]
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def plugin_sources(address: str) -> list[bytes]:
    """The plug-in's file, and the user's own modules that it imports, directly or through each other."""
    load_plugin(address)
    source = address.rpartition(":")[0]
    if source.endswith(".py"):
        files = [Path(source).expanduser().resolve()]
    else:
        files = [Path(file) for file in [getattr(sys.modules[source], "__file__", None)] if file]
    libraries = {sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()}
    folders = [Path(entry).resolve() for entry in sys.path if not entry.startswith(tuple(libraries))]
    for file in files:  # it grows
        found = _imported(file, [file.parent, *folders]) if file.suffix == ".py" else ()
        files += [other for other in dict.fromkeys(found) if other not in files]
    return [file.read_bytes() for file in files]


def _imported(file: Path, folders: list[Path]) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            roots, modules = folders, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            roots = list(file.parents[node.level - 1 : node.level]) if node.level else folders
            modules = [f"{node.module or ''}.{name}" for name in ("", *(alias.name for alias in node.names))]
        else:
            continue
        for module in modules:
            if module.partition(".")[0] not in ("dist_msml", "msml_kernels"):
                places = (root.joinpath(*module.split(".")) for root in roots)
                paths = (path for at in places for path in (Path(f"{at}.py"), at / "__init__.py"))
                yield from [path for path in paths if path.is_file()][:1]
