"""List the settings with their defaults and meanings, or write a JSON schema of them for an editor."""

__lazy_modules__ = ["dist_msml.methods", "dist_msml.models.transforms"]

import argparse
import json
from collections.abc import Iterator

from dist_msml.core.errors import UserError, reported_errors
from dist_msml.methods import METHODS, method_class
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings.reference import Key, as_table, as_text, json_schema, keys_of

#: The reference's headings, and how their keys start.
SECTIONS = {
    "Data and episodes": ("data.", "episode."),
    "The model": ("model.", "method."),
    "Pretraining": ("pretrain.",),
    "Meta-training": ("train.",),
    "Scoring": ("eval.",),
    "The run": ("",),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="dist-msml keys", description=__doc__, allow_abbrev=False)
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "topic", metavar="SECTION | METHOD", nargs="?", default="", help="such as pretrain or tim"
    )
    form.add_argument("--schema", action="store_true", help="print a JSON schema of settings files")
    form.add_argument("--markdown", action="store_true", help="print the reference page")
    arguments = parser.parse_args(argv)
    with reported_errors():
        if arguments.schema:
            print(
                json.dumps(
                    json_schema({name: kind.settings_type for name, kind in METHODS.items()}), indent=2
                )
            )
        else:
            print("\n\n".join(reference_page()) if arguments.markdown else as_text(_about(arguments.topic)))


def _about(topic: str) -> list[Key]:
    if general := [key for key in keys_of() if key.name.startswith(topic)]:
        return general
    if topic not in METHODS and ":" not in topic:
        raise UserError(f"no key starts with {topic}, and it is none of the methods {', '.join(METHODS)}")
    return [key for key in keys_of(method_class(topic).settings_type, "method.") if key.name != "method.name"]


def reference_page() -> Iterator[str]:
    yield "# Every key"
    yield (
        "Look up a setting here; [Settings](settings.md) says how to give one. A default holds where the "
        "recipe is silent.\n"
        "This page is the output of `dist-msml keys --markdown`, which reads the settings' types."
    )
    remaining = list(keys_of())
    for heading, starts in SECTIONS.items():
        yield from (f"## {heading}", as_table(key for key in remaining if key.name.startswith(starts)))
        remaining = [key for key in remaining if not key.name.startswith(starts)]
    shared = list(keys_of(TransformSettings, "method."))
    yield "## Feature transforms"
    yield "They act in this order. Every method has them except `relation`, `frn` and `reptile`."
    yield as_table(shared[1:])
    for name, kind in METHODS.items():
        yield f"## {name}"
        yield as_table(key for key in keys_of(kind.settings_type, "method.") if key not in shared)
        if kind.search_space:
            yield f"`compare` tunes {', '.join(f'`method.{key}`' for key in kind.search_space)}."


if __name__ == "__main__":
    main()
