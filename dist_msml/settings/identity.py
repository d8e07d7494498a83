"""Which settings make two runs compute different things."""

import hashlib
import json
from typing import Any

from dist_msml.settings.sections import Settings
from dist_msml.settings.values import Values, flatten, to_values

# These say where and how a run is computed, not what it computes, so they may change when it resumes.
PLACEMENT = (
    *("name", "device", "deterministic", "compile", "engine", "deepspeed.", "run.", "wandb."),
    *("data.path", "data.memory_gb", "data.cache_gb", "method.backend"),
    "model.activation_checkpointing",
    *("train.tasks_per_part", "train.micro_batch", "train.checkpoint_every", "train.log_every"),
)


def same_method(one: str, other: str) -> bool:
    """A user's method is the same one after its file has moved."""
    return one.rpartition(":")[1:] == other.rpartition(":")[1:]


def differences(old: Settings, new: Settings) -> dict[str, tuple[Any, Any]]:
    """Each key that differs, with its old and new value. Of two methods, only keys that both have count."""
    before, after = _essentials(old), _essentials(new)
    keys = list(before | after)
    if not same_method(old.method.name, new.method.name):
        keys = [key for key in keys if not key.startswith("method.") or (key in before and key in after)]
    return {key: (before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)}


def fingerprint(settings: Settings, *inputs: str | None) -> str:
    """Of the values that differ from the defaults, so that a new key renames no folder, and of `inputs`."""
    values = flatten(settings.model_dump(exclude_defaults=True))
    chosen = {key: value for key, value in values if not key.startswith(PLACEMENT)}
    return hashlib.sha256(json.dumps([chosen, *inputs], sort_keys=True, default=str).encode()).hexdigest()[:8]


def _essentials(settings: Settings) -> Values:
    return {key: value for key, value in to_values(settings).items() if not key.startswith(PLACEMENT)}
