"""The tensors in a file from `torch.save`, read without importing or calling anything that the file names.

`torch.load(weights_only=True)` refuses the format before PyTorch 1.6, and any file with a NumPy number or a
config object beside its weights. Here every class and function in the pickle becomes an inert record.
"""

import pickle
import zipfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any, Self

import torch
from torch import Tensor

from dist_msml.core.errors import UserError, out_of_memory

MAGIC = 0x1950A86A20F9469CFC6C  # opens a file in the old format
TYPES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8},
    **{"Byte": torch.uint8, "Bool": torch.bool, "Untyped": torch.uint8},
    **{"ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128},
}
#: Nothing would run these, but no training script saves them, and the user should know what the file is.
COMMANDS = ("eval", "exec", "open", "system", "popen", "Popen", "__import__")
MEMBERS = ("_parameters", "_buffers", "_modules")  # where a pickled module keeps its parts


def read_torch_file(path: Path) -> dict[str, Tensor]:
    """Every tensor, named by the keys that lead to it: `state_dict.encoder.conv1.weight`."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            return _read_zip(file) if zipped else _read_stream(file)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if out_of_memory(error) or isinstance(error, PermissionError):
            raise
        cause = str(error) if isinstance(error, UserError) else "is damaged, or is not from torch.save"
        raise UserError(f"model.weights: {path} {cause}") from None


class _Record:
    """Notes what the pickle asked of a class or function."""

    name = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.entries = arguments, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 keeps an array's bytes in a str.
        self.types: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> type[_Record]:
        if name in COMMANDS:
            raise UserError(f"holds code ({module}.{name}), which is never run. Do not trust this file.")
        return type("Record", (_Record,), {"name": name})

    def persistent_load(self, address: Any) -> Any:
        if address[0] == "module":  # The old format keeps a class's source beside it.
            return address[1]
        kind, key = address[1].name.removesuffix("Storage"), address[2]
        if kind not in TYPES:
            raise UserError(f"holds {kind} tensors: save the weights before they are quantised")
        self.types[key] = TYPES[kind]
        view = address[5] if len(address) > 5 else None
        return key, TYPES[kind], view[1] if view else 0


def _read_zip(file: IO[bytes]) -> dict[str, Tensor]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{root}/data.pkl") as pickled:
            content = _Unpickler(pickled).load()
        return dict(
            _tensors(content, "", cache(lambda key: _bytes(archive.read(f"{root}/data/{key}"))), set())
        )


def _read_stream(file: IO[bytes]) -> dict[str, Tensor]:
    """Five pickles, then each storage: its length in elements, and its bytes."""
    magic, _version, _system = (_Unpickler(file).load() for _ in range(3))
    if magic != MAGIC:
        raise ValueError(magic)
    unpickler = _Unpickler(file)
    content = unpickler.load()
    storages = {
        key: _bytes(file.read(int.from_bytes(file.read(8), "little") * unpickler.types[key].itemsize))
        for key in _Unpickler(file).load()
    }
    return dict(_tensors(content, "", storages.__getitem__, set()))


def _bytes(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8) if content else torch.empty(0).byte()


def _tensors(
    value: Any, name: str, storage: Callable[[str], Tensor], seen: set[int]
) -> Iterator[tuple[str, Tensor]]:
    """`seen` has the containers not to enter again. Some refer to each other, as a config's nodes do."""
    if isinstance(value, _Record) and value.name.startswith("_rebuild_"):
        if (tensor := _rebuilt(value.name, value.arguments, storage)) is not None:
            yield name, tensor
    elif isinstance(value, _Record | dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        found: list[tuple[str, Tensor]] = []
        for key, child in _children(value):
            found += _tensors(
                child, name if key in MEMBERS else f"{name}.{key}".removeprefix("."), storage, seen
            )
        if found:
            seen.remove(id(value))  # A layer may be a part of a network under two names.
        yield from found


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    if not isinstance(value, _Record):
        return list(enumerate(value))
    if value.name == "OrderedDict" and value.arguments:  # as Python 2 pickles it
        return [(key, child) for key, child in value.arguments[0]]
    return list((value.entries or (value.state if isinstance(value.state, dict) else {})).items())


def _rebuilt(function: str, arguments: Any, storage: Callable[[str], Tensor]) -> Tensor | None:
    """None for a kind of tensor that holds no weights, such as a sparse one."""
    if function.startswith("_rebuild_parameter"):
        return _rebuilt(arguments[0].name, arguments[0].arguments, storage)
    if function.startswith("_rebuild_from_type"):
        return _rebuilt(arguments[0].name, arguments[2], storage)
    if not function.startswith("_rebuild_tensor"):
        return None
    (key, dtype, start), offset, shape, strides = arguments[:4]
    if function == "_rebuild_tensor_v3":
        dtype = {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}[
            f"torch.{arguments[6].name}"
        ]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    return storage(key).view(dtype).as_strided(shape, strides, start + offset)  # which checks the bounds
