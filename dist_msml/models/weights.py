"""Reads `model.weights`, a local file, without running any code that it holds."""

import argparse
import hashlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from dist_msml.core.errors import UserError, some
from dist_msml.core.tensor_file import load_tensors

RANDOM = "random"  # as `model.weights`: start a timm model untrained
CONTAINERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class Weights:
    path: Path
    tensors: dict[str, Tensor]
    #: Whether a run wrote the file. Its names are then those of a Backbone, not of the bare network.
    from_run: bool = False
    #: The hashes of the classes that the run was trained on.
    classes: list[str] = field(default_factory=list)

    def load_into(self, module: nn.Module, name: str) -> None:
        """Every tensor of `module` must be in the file, and every tensor of the file must have its place."""
        ours, theirs = (
            {key: value.shape for key, value in state.items() if not key.endswith("num_batches_tracked")}
            for state in (module.state_dict(), self.tensors)
        )
        faults = {
            "it lacks": [key for key in ours if key not in theirs],
            "there is no place for": [key for key in theirs if key not in ours],
            "the shapes differ in": [key for key in ours if theirs.get(key, ours[key]) != ours[key]],
        }
        if causes := [f"{fault} {some(keys, 3)}" for fault, keys in faults.items() if keys]:
            raise self.misfit(name, "; ".join(causes))
        module.load_state_dict(self.tensors, strict=False)

    def misfit(self, name: str, cause: str) -> UserError:
        return UserError(f"model.weights: {self.path} does not fit {name}: {cause}")


def weights_file(setting: str | None) -> Path | None:
    return Path(setting).expanduser() if setting and setting != RANDOM else None


def describe_file(path: Path) -> str:
    """What a result says of these weights. It tells apart two files of one name."""
    with path.open("rb") as file:
        return f"{path.name} (sha256 {hashlib.file_digest(file, 'sha256').hexdigest()[:12]})"


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise UserError(f"model.weights: there is no file {path}")
    if path.suffix.lower() != ".safetensors":
        return Weights(path, _unpickle(path))
    try:
        with safe_open(path, "pt") as file:
            from_run = "facts" in (file.metadata() or {})
        if not from_run:
            return Weights(path, load_file(path))
    except SafetensorError as error:
        raise UserError(f"model.weights: {path} is damaged: {error}") from None
    tensors, facts = load_tensors(path)
    if "classes" not in facts:
        raise UserError(f"model.weights: {path} is not a run's model.safetensors or pretrained.safetensors")
    backbone = {key.removeprefix("backbone."): v for key, v in tensors.items() if key.startswith("backbone.")}
    return Weights(path, backbone, from_run=True, classes=facts["classes"])


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts save their options
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError):
        raise UserError(
            f"model.weights: {path} is damaged, or holds code, which is never run. "
            "Save the model's state_dict() with torch.save, or as a .safetensors file."
        ) from None
    if isinstance(content, dict):
        content = next((content[key] for key in CONTAINERS if isinstance(content.get(key), dict)), content)
    if not (isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values())):
        raise UserError(f"model.weights: {path} holds no state_dict")
    # DistributedDataParallel and torch.compile put these before every name.
    for prefix in ("module.", "_orig_mod.", "module."):
        if all(key.startswith(prefix) for key in content):
            content = {key.removeprefix(prefix): value for key, value in content.items()}
    return content
