"""The pickles in which mini-ImageNet is passed around, read without running anything that they name."""

import pickle
import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from dist_msml.core.errors import UserError, some
from dist_msml.data.blobs import Blob, Spool
from dist_msml.importers.found import Found, with_splits
from dist_msml.importers.tree import Files, damaged


def read_pickles(files: Files, spool: Spool) -> Found:
    found = Found("pickles")
    for blob, split in with_splits(files):
        found.read.append(blob)
        if re.search(r"train_phase_(val|test)[^/]*$", blob.name):
            found.notes.append(f"Left out {blob.name}: it holds further images of the training classes.")
            continue
        try:
            for label, row, pixels in _labelled_rows(_load(blob), blob.name):
                found.images(split, label).append(spool.add_pixels(f"{blob.name}[{row}]", pixels))
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{blob.name} does not hold images and labels as expected ({error})") from None
    return found


def _labelled_rows(content: Any, name: str) -> Iterator[tuple[str, int, np.ndarray]]:
    fields = {_text(k): _unwrap(v) for k, v in content.items()} if isinstance(content, dict) else {}
    if {"image_data", "class_dict"} <= fields.keys():  # Ren et al.; learn2learn.
        images = fields["image_data"]
        rows = [
            (_text(label), int(row)) for label, rows in fields["class_dict"].items() for row in _unwrap(rows)
        ]
    elif {"data", "labels"} <= fields.keys():  # Gidaris and Komodakis; MetaOptNet.
        images = fields["data"]
        names = {_text(label): _text(name) for name, label in fields.get("catname2label", {}).items()}
        rows = [(names.get(_text(label), _text(label)), row) for row, label in enumerate(fields["labels"])]
    else:
        raise UserError(
            f"{name} holds {some(fields) or type(content).__name__}; "
            "a data set has image_data and class_dict, or data and labels"
        )
    if sorted(row for _, row in rows) != list(range(len(images))):
        raise UserError(
            f"{name} has {len(images):,} images, and its {len(rows):,} labels do not match them one to one"
        )
    for label, row in rows:
        yield label, row, _unwrap(images[row])


def _load(blob: Blob) -> Any:
    with open(blob.path, "rb") as file:
        try:
            return _Unpickler(file, encoding="latin1").load()  # Python 2 keeps an array's bytes in a str.
        except UserError as error:
            raise UserError(f"{blob.name} {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise damaged(blob, "a pickle", str(error) or type(error).__name__) from None


class _Dtype:
    """Stands in for numpy.dtype, whose own unpickling trusts what it is given."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(_text(code))
        if self.dtype.kind not in "biufSU":
            raise UserError(f"holds an array of {self.dtype}; only arrays of numbers or text are read")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for numpy.ndarray, likewise."""

    def __init__(self, *_: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, content = state[-4:]
        self.array = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: Any, dtype: _Dtype, shape: tuple[int, ...] = (), order: Any = "C") -> np.ndarray:
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        harmless = {
            "numpy.dtype": _Dtype,
            "numpy.ndarray": _Array,
            "numpy.core.multiarray._reconstruct": _Array,
            "numpy.core.multiarray.scalar": lambda dtype, content: _from_buffer(content, dtype).item(),
            "numpy.core.numeric._frombuffer": _from_buffer,
            "_codecs.encode": lambda text, _: text.encode("latin1"),  # Bytes, in protocol 2.
            "collections.OrderedDict": OrderedDict,
            "collections.defaultdict": defaultdict,
            "builtins.list": list,
            "builtins.int": int,
            "builtins.range": range,
        }
        key = f"{module}.{name}".replace("._core.", ".core.").replace("__builtin__", "builtins")
        key = key.replace(".xrange", ".range").replace(".long", ".int")
        if key not in harmless:
            raise UserError(f"would run {module}.{name}; only arrays, lists and dictionaries are read")
        return harmless[key]


def _unwrap(value: Any) -> Any:
    return value.array if isinstance(value, _Array) else value


def _text(value: object) -> str:
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else str(value)
