"""Reads settings from a recipe or a YAML file, and from KEY=VALUE overrides."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_origin

import yaml

from dist_msml.core.errors import UserError
from dist_msml.settings.identity import same_method
from dist_msml.settings.migration import upgraded
from dist_msml.settings.sections import MethodSettings, Settings
from dist_msml.settings.values import Values, flatten, from_values, known_keys, nearest

RECIPES = Path(__file__).parent.parent / "recipes"
KEYS = known_keys()
#: The keys under which any others may stand.
OPEN = (*(key for key, kind in KEYS.items() if get_origin(kind) is dict), "method.options")


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_settings(source: str | Path, *layers: Sequence[str]) -> Settings:
    """Read a recipe, by name or from a file, and lay each list of overrides over it in turn."""
    return overridden(read_values(source), *layers)


def read_values(source: str | Path) -> Values:
    return _read(_locate(str(source), Path()), ())


def overridden(values: Values, *layers: Sequence[str]) -> Settings:
    for overrides in layers:
        values = _layered(values, [pair for override in overrides for pair in _parse(override).items()])
    return from_values(values)


def to_yaml(tree: dict[str, Any]) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def _layered(base: Values, layer: Iterable[tuple[str, Any]]) -> Values:
    """The keys that `base` set for its method drop away where `layer` names another."""
    layer = list(layer)
    old, new = base.get("method.name", MethodSettings().name), dict(layer).get("method.name")
    stays = new is None or same_method(str(old), str(new))
    values = {key: value for key, value in base.items() if stays or not key.startswith("method.")}
    for key, value in layer:
        if key in OPEN:  # it is None, which clears them
            values = {other: kept for other, kept in values.items() if not other.startswith(f"{key}.")}
        else:
            values[key] = value
    return values


def _locate(source: str, folder: Path) -> Path:
    if source in recipe_names():
        return RECIPES / f"{source}.yaml"
    if not (folder / source).is_file():
        raise UserError(
            f"{source!r} is neither a file nor a recipe.{nearest(source, recipe_names())} "
            f"The recipes are: {', '.join(recipe_names())}."
        )
    return folder / source


class _Loader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys, and drop the first with all that is under it."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if (name := str(key.value)) in lines:
                raise yaml.YAMLError(
                    f"`{name}` stands on lines {lines[name]} and {key.start_mark.line + 1}: join the two"
                )
            lines[name] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def _read(path: Path, parents: tuple[Path, ...]) -> Values:
    if path.resolve() in parents:
        raise UserError(f"{path} extends itself")
    try:
        tree = yaml.load(path.read_bytes(), _Loader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold settings as `key: value` lines")
    base = tree.pop("extends", None)
    keys = [key for key, _ in flatten(tree)]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"{path} sets {twice[0]} twice")
    values = _read(_locate(str(base), path.parent), (*parents, path.resolve())) if base else {}
    return _layered(values, ({"name": path.stem} | _checked(upgraded(dict(flatten(tree)), path))).items())


def _parse(override: str) -> Values:
    if not isinstance(override, str):
        raise UserError(f'{override!r} is not a setting: give each as an argument of its own, "KEY=VALUE"')
    key, equals, text = override.removeprefix("--").partition("=")
    if not equals:
        raise UserError(f"{override!r} is not a setting: write KEY=VALUE, or --config RECIPE for a recipe")
    kind = KEYS.get(key)
    if text in ("None", "null") and kind is not str:  # W&B's agent writes None
        return _checked({key: None})
    if kind in (str, str | None):  # a path or a name stays as it was typed
        return {key: text}
    try:
        return _checked(dict(flatten({key: yaml.load(text, _Loader)})))
    except yaml.YAMLError:
        raise UserError(f"{key}: cannot read the value {text!r}") from None


def _checked(values: Values) -> Values:
    for key, value in values.items():
        if key in OPEN and value is not None:
            raise UserError(
                f"{key} holds keys of its own: write {key}.NAME=VALUE, or {key}=None to clear them"
            )
        if not (key in KEYS or key.startswith(("method.", *(f"{name}." for name in OPEN)))):
            raise UserError(f"there is no setting {key!r}.{nearest(key, list(KEYS))}")
    return {key: value if key in KEYS else _numbers(value) for key, value in values.items()}


def _numbers(value: Any) -> Any:
    """YAML 1.1 takes 1e-5 for text, and no type is there to put that right."""
    if isinstance(value, list):
        return [_numbers(item) for item in value]
    is_number = isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value)
    return float(value) if is_number else value
