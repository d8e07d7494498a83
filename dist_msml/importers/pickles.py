"""Reading a pickle without running anything that it names."""

import pickle
from collections import OrderedDict, defaultdict
from typing import Any

import numpy as np

from dist_msml.core.errors import UserError
from dist_msml.data.blobs import Blob
from dist_msml.importers.tree import damaged


def load_pickle(blob: Blob) -> Any:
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
        self.dtype = np.dtype(as_text(code))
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


def unwrap(value: Any) -> Any:
    return value.array if isinstance(value, _Array) else value


def as_text(value: object) -> str:
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else str(value)
