"""A method takes its own keys and no others, so that every key that is accepted acts."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from dist_msml.core.errors import UserError
from dist_msml.core.plugins import is_plugin, plugin_sources
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings import MethodSettings
from dist_msml.settings.values import flatten, known_keys, nearest, validated


class OptionSettings(MethodSettings):
    """For a method that types no settings of its own."""

    options: dict[str, Any] = {}  # noqa: RUF012
    """Untyped settings of your own method."""


class FeatureOptionSettings(OptionSettings, TransformSettings):
    """The same, for a FeatureMethod."""


def typed_settings(kind: type[MethodSettings], given: MethodSettings) -> MethodSettings:
    values = dict(flatten(given.model_dump(), "method."))
    own = known_keys(kind, "method.")
    _refuse([key for key in values if not any(f"{key}.".startswith(f"{name}.") for name in own)], own, given)
    return validated(kind, values, "method.")


class _Options(dict[str, Any]):
    """Notes which keys are asked for."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self.asked: set[object] = set()

    def __contains__(self, key: object) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def __iter__(self) -> Iterator[str]:
        """With this overridden, `**options` asks for each key."""
        return super().__iter__()

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()


@contextmanager
def options_checked(settings: MethodSettings) -> Iterator[MethodSettings]:
    """Yield the settings to build a method with, and then refuse any `method.options` that it has no use for.

    An option is in use if the constructor asks for it, or if the method's source quotes its name.
    """
    if not (given := getattr(settings, "options", None)):
        yield settings
        return
    options = _Options(given)
    yield settings.model_copy(update={"options": options})
    source = b"".join(plugin_sources(settings.name)) if is_plugin(settings.name) else b""
    unused = [
        key
        for key in given
        if key not in options.asked and not re.search(rb"['\"]%b['\"]" % re.escape(key.encode()), source)
    ]
    own = [
        *known_keys(type(settings), "method."),
        *(f"method.options.{key}" for key in sorted(map(str, options.asked))),
    ]
    _refuse(
        [f"method.options.{key}" for key in unused], [key for key in own if key != "method.options"], settings
    )


def _refuse(keys: list[str], own: Iterable[str], settings: MethodSettings) -> None:
    if keys:
        own = [key for key in own if key != "method.name"]
        close = nearest(keys[0].removeprefix("method."), [key.removeprefix("method.") for key in own])
        raise UserError(
            f"the method {settings.name} has no setting {', '.join(keys)}."
            f"{close.replace(' mean ', ' mean method.')} Its own keys are: {', '.join(own) or 'none'}."
        )
