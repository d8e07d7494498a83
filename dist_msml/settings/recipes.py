"""Turns a recipe and command-line overrides into Settings, and compares two Settings."""

import difflib
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from dist_msml.core.errors import UserError
from dist_msml.settings import Settings

RECIPES = Path(__file__).parent.parent / "recipes"

# These say where and how a run is computed, not what it computes, so they may change when it resumes.
PLACEMENT = (
    "name",
    "device",
    "deterministic",
    "compile",
    "engine",
    "deepspeed.",
    "run.",
    "wandb.",
    "data.path",
    "data.memory_gb",
    "method.backend",
    "train.tasks_per_part",
    "train.checkpoint_every",
    "train.log_every",
)
# Newer than format version 1. At these values they stay out of a run's hash, so that its folder is found.
ADDED = {
    "pretrain.scale": 1.0,
    "pretrain.muon_lr": None,
    "pretrain.classifier": "linear",
    "model.mirror": False,
    "train.turn_classes": False,
    "method.feature_power": None,
}


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_settings(source: str | Path, overrides: Sequence[str] = ()) -> Settings:
    """Read a recipe, by name or from a file, and apply KEY=VALUE overrides to it."""
    values = _read(_locate(str(source), Path()), ())
    for override in overrides:
        values |= _parse(override)
    return from_values(values)


def from_values(values: dict[str, Any]) -> Settings:
    """Validate settings given by their dotted keys."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, last = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[last] = value
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        raise UserError("\n".join(_explain(error, values))) from None


def to_values(settings: Settings) -> dict[str, Any]:
    return dict(_flatten(settings.model_dump()))


def replace(settings: Settings, values: dict[str, Any]) -> Settings:
    return from_values(to_values(settings) | values)


def to_yaml(settings: Settings) -> str:
    return yaml.safe_dump(settings.model_dump(), sort_keys=False, allow_unicode=True)


def differences(old: Settings, new: Settings) -> dict[str, tuple[Any, Any]]:
    """The keys that make two runs compute different things, each with its old and new value."""
    before, after = _essentials(old), _essentials(new)
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def fingerprint(settings: Settings, data_hash: str) -> str:
    values = {key: v for key, v in _essentials(settings).items() if (key, v) not in ADDED.items()}
    text = json.dumps([values, data_hash], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def known_keys(model: type[BaseModel] = Settings, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its type."""
    keys: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            keys |= known_keys(type(field.default), f"{prefix}{name}.")
        else:
            keys[prefix + name] = field.annotation
    return keys


def _essentials(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in to_values(settings).items() if not key.startswith(PLACEMENT)}


def _locate(source: str, folder: Path) -> Path:
    if source in recipe_names():
        return RECIPES / f"{source}.yaml"
    if not (folder / source).is_file():
        raise UserError(
            f"{source!r} is neither a file nor a recipe.{_nearest(source, recipe_names())} "
            f"The recipes are: {', '.join(recipe_names())}."
        )
    return folder / source


def _read(path: Path, parents: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in parents:
        raise UserError(f"{path} extends itself")
    try:
        tree = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold settings as `key: value` lines")
    if tree.get("format_version", 1) != 1:
        raise UserError(f"{path} has format version {tree['format_version']}; upgrade dist-msml to read it")
    base = tree.pop("extends", None)
    values = _read(_locate(str(base), path.parent), (*parents, path.resolve())) if base else {}
    return values | {"name": path.stem} | _checked(tree)


def _parse(override: str) -> dict[str, Any]:
    key, equals, text = override.removeprefix("--").partition("=")
    if not equals:
        raise UserError(f"{override!r} is not a setting: write KEY=VALUE, or --config RECIPE for a recipe")
    kind = known_keys().get(key)
    if text in ("None", "null") and kind is not str:  # W&B's agent writes None
        return _checked({key: None})
    if kind in (str, str | None):  # a path or a name stays as it was typed
        return {key: text}
    try:
        return _checked({key: yaml.safe_load(text)})
    except yaml.YAMLError:
        raise UserError(f"{key}: cannot read the value {text!r}") from None


def _checked(tree: dict[str, Any]) -> dict[str, Any]:
    values, known = dict(_flatten(tree)), list(known_keys())
    for key in values:
        is_option = key.startswith(("model.options.", "method.options."))
        if key.endswith(".options") or not (key in known or is_option):
            raise UserError(f"there is no setting {key!r}.{_nearest(key, known)}")
    return values


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _nearest(word: str, choices: list[str]) -> str:
    partly = [choice for choice in choices if word in choice.split(".")]
    matches = partly or difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f" Did you mean {' or '.join(matches[:4])}?" if matches else ""


def _explain(error: ValidationError, values: dict[str, Any]) -> Iterator[str]:
    for problem in error.errors():
        place = ".".join(map(str, problem["loc"])) + "."
        key = next((key for key in values if place.startswith(key + ".")), None)
        message = problem["msg"].removeprefix("Value error, ")
        yield f"{key}={values[key]!r}: {message}" if key else message
