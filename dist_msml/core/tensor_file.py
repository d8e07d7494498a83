"""Tensors and facts in one safetensors file: atomic, versioned, checksummed, and free of pickles."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dist_msml.core.errors import UserError
from dist_msml.core.files import atomic_path

FORMAT_VERSION = 2  # version 1 differs in the names of some tensors: see runs/migration.py


def save_tensors(path: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
    plain = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    text = json.dumps(facts)
    metadata = {"format_version": str(FORMAT_VERSION), "facts": text, "crc32": _checksum(plain, text)}
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(plain, metadata))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    if "format_version" not in metadata:
        raise UserError(f"{path} was not written by dist-msml")
    if metadata["format_version"] not in map(str, range(1, FORMAT_VERSION + 1)):
        raise UserError(
            f"{path} has format version {metadata['format_version']}; upgrade dist-msml to read it"
        )
    if metadata.get("crc32") != _checksum(tensors, metadata.get("facts", "")):
        raise UserError(f"{path} is damaged: its content does not match its checksum")
    return tensors, json.loads(metadata["facts"])


def _checksum(tensors: dict[str, Tensor], text: str) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
