"""The files of a run, and the rule that one job at a time, with the same settings, may write them."""

__lazy_modules__ = ["dist_msml.methods"]  # a report needs no torch

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from dist_msml.core.errors import UserError
from dist_msml.core.files import write_text
from dist_msml.methods import resolve
from dist_msml.settings import Settings
from dist_msml.settings.identity import differences
from dist_msml.settings.recipes import overridden, read_values, to_yaml
from dist_msml.settings.values import Values

LOCK_WAIT_SECONDS = 5  # lets the workers of a job that was just killed finish dying
#: Raising these may extend a run: see training/extension.py.
LENGTHS = ("pretrain.epochs", "train.steps")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.pretrained = self.path / "pretrained.safetensors"
        #: The checkpoint at the end of pretraining, kept where its schedule can go on.
        self.pretraining = self.path / "pretraining.safetensors"
        #: Holds the run as it was before each extension.
        self.earlier = self.path / "earlier"
        self.model = self.path / "model.safetensors"
        self.episodes = self.path / "episodes.json"
        self.sample = self.path / "sample.json"
        #: Written last: a run is finished when this exists.
        self.results = self.path / "results.json"

    def settings(self, overrides: Sequence[str] = ()) -> Settings:
        return overridden(self.values(), overrides)

    def values(self) -> Values:
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml")
        return read_values(self.config)

    def require_finished(self) -> None:
        self.settings()
        if not self.results.is_file():
            kept = f". What it was before it was extended is in {self.earlier}" * self.earlier.is_dir()
            raise UserError(f"the run in {self.path} has not finished; its training command resumes it{kept}")

    @contextmanager
    def claimed(self, settings: Settings) -> Iterator[None]:
        """Hold the folder for a job with these settings, or say why not and change nothing."""
        self._check(settings)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=LOCK_WAIT_SECONDS)
        except Timeout:
            raise UserError(f"another job is running in {self.path}; give this one its own run.dir") from None
        with lock:
            self._check(settings)
            for leftover in self.path.glob(".*.partial"):
                leftover.unlink()
            yield

    def write_config(self, settings: Settings) -> None:
        write_text(self.config, to_yaml(settings.model_dump()))

    def has_settings(self) -> bool:
        """Whether there is a config.yaml, and it is a run's and not the user's own."""
        return self.config.is_file() and (
            self.metrics.is_file() or _as_a_run_writes_it(self.config.read_bytes())
        )

    def changes(self, settings: Settings) -> dict[str, tuple[Any, Any]]:
        """The settings that differ from the run's, each with its old and new value."""
        stored = self.settings()
        return differences(
            resolve(stored) if stored.method.name == settings.method.name else stored, settings
        )

    def refusal(self, changed: dict[str, tuple[Any, Any]], advice: str) -> UserError:
        lines = "".join(f"\n  {key}: {old} there, {new} here" for key, (old, new) in changed.items())
        return UserError(f"{self.path} holds a run with other settings:{lines}\n{advice}")

    def _check(self, settings: Settings) -> None:
        records = (
            self.metrics,
            self.checkpoint,
            self.pretrained,
            self.model,
            self.episodes,
            self.sample,
            self.results,
        )
        found = next((file.name for file in records if file.exists()), None)
        if not self.config.exists():
            if found:
                raise UserError(f"{self.path} has a {found} but no config.yaml; choose another run.dir")
            return
        if not (found or _as_a_run_writes_it(self.config.read_bytes())):
            raise UserError(
                f"{self.config} is a file of your own, and a run writes its settings under that name. "
                "Rename the file, or choose another run.dir."
            )
        changed = self.changes(settings)
        if not only_lengthens(changed):
            raise self.refusal(changed, "Repeat its settings to resume it, or choose another run.dir.")


def only_lengthens(changed: dict[str, tuple[Any, Any]]) -> bool:
    return all(key in LENGTHS and new > old for key, (old, new) in changed.items())


def _as_a_run_writes_it(content: bytes) -> bool:
    try:
        return content.startswith(b"format_version:") and content == to_yaml(yaml.safe_load(content)).encode()
    except yaml.YAMLError:
        return False


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")
