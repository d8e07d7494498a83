"""The settings' own documentation, as text for a terminal, as Markdown and as a JSON schema."""

import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel

from dist_msml.settings.sections import MethodSettings, Settings


class Key(NamedTuple):
    name: str
    default: str
    meaning: str


def keys_of(model: type[BaseModel] = Settings, prefix: str = "") -> Iterator[Key]:
    """A key that a subclass only gives another default keeps its description."""
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from keys_of(type(field.default), f"{prefix}{name}.")
            continue
        inherited = (vars(kind).get("__pydantic_fields__", {}).get(name) for kind in model.__mro__)
        meaning = next((own.description for own in inherited if own and own.description), "")
        if len(choices := _choices(field.annotation)) > 1:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        default = "None" if field.default is None else json.dumps(field.default).replace('"', "")
        yield Key(prefix + name, default, " ".join(meaning.split()))


def _choices(kind: Any) -> tuple[Any, ...]:
    members = [member for member in get_args(kind) if member is not type(None)]
    if get_origin(kind) is Literal:
        return get_args(kind)
    return _choices(members[0]) if len(members) == 1 and get_origin(members[0]) is Literal else ()


def as_text(keys: Iterable[Key]) -> str:
    def entry(key: Key) -> str:
        return f"  {key.name}={key.default}\n" + textwrap.indent(textwrap.fill(key.meaning, 90), " " * 6)

    return "\n".join(map(entry, keys))


def as_table(keys: Iterable[Key]) -> str:
    rows = (f"| `{key.name}` | `{key.default}` | {key.meaning} |" for key in keys)
    return "\n".join(["| key | default | meaning |", "|---|---|---|", *rows])


def json_schema(methods: Mapping[str, type[MethodSettings]]) -> dict[str, Any]:
    """Of a settings file. It may take its method from the file that it extends, so any method's keys pass."""
    schema = Settings.model_json_schema()
    variants: dict[str, list[Any]] = {}
    for kind in methods.values():
        for key, own in kind.model_json_schema()["properties"].items():
            variants.setdefault(key, []).extend([own] * (own not in variants.get(key, [])))
    properties: dict[str, Any] = {key: {"anyOf": own} for key, own in variants.items()}
    properties["name"] = variants["name"][0] | {"examples": list(methods)}
    schema["properties"]["method"] = {"type": "object", "properties": properties}
    schema["properties"]["extends"] = {"type": "string", "description": "A recipe or a file to start from."}
    return schema
