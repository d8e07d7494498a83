"""Settings as a flat mapping from dotted keys to values, and back."""

import difflib
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from dist_msml.core.errors import UserError
from dist_msml.settings.sections import Settings

Values = dict[str, Any]


def from_values(values: Values) -> Settings:
    return validated(Settings, values)


def validated[Model: BaseModel](model: type[Model], values: Values, prefix: str = "") -> Model:
    """`model` from those of the values whose keys start with `prefix`."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        if key.startswith(prefix):
            *sections, last = key.removeprefix(prefix).split(".")
            node = tree
            for section in sections:
                node = node.setdefault(section, {})
                if not isinstance(node, dict):
                    raise UserError(f"there is no setting {key!r}: {section} has one value, and no keys")
            node[last] = value
    try:
        return model.model_validate(tree)
    except ValidationError as error:
        raise UserError("\n".join(_explain(error, values, prefix))) from None


def to_values(settings: Settings) -> Values:
    return dict(flatten(settings.model_dump()))


def replace(settings: Settings, values: Values) -> Settings:
    """A method's settings keep their type."""
    values = to_values(settings) | values
    method = validated(type(settings.method), values, "method.")
    return from_values(values).model_copy(update={"method": method})


def known_keys(model: type[BaseModel] = Settings, prefix: str = "") -> dict[str, Any]:
    """Every dotted key, with its type."""
    keys: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            keys |= known_keys(type(field.default), f"{prefix}{name}.")
        else:
            keys[prefix + name] = field.annotation
    return keys


def flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nearest(word: str, choices: list[str]) -> str:
    partly = [choice for choice in choices if word in choice.split(".")]
    matches = partly or difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f" Did you mean {' or '.join(matches[:4])}?" if matches else ""


def _explain(error: ValidationError, values: Values, prefix: str) -> Iterator[str]:
    for problem in error.errors():
        place = prefix + ".".join(map(str, problem["loc"]))
        key = next((key for key in values if f"{place}.".startswith(f"{key}.")), None)
        message = problem["msg"].removeprefix("Value error, ")
        if key:
            yield f"{key}={values[key]!r}: {message}"
        else:
            yield message if problem["type"] == "value_error" else f"{place}: {message}"
