"""The files of a run, and the rule that one job at a time, with the same settings, may write them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dist_msml.core.errors import UserError
from dist_msml.core.files import write_text
from dist_msml.settings import Settings
from dist_msml.settings.recipes import differences, load_settings, to_yaml

LOCK_WAIT_SECONDS = 5  # lets the workers of a job that was just killed finish dying


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.pretrained = self.path / "pretrained.safetensors"
        self.model = self.path / "model.safetensors"
        self.episodes = self.path / "episodes.json"
        self.sample = self.path / "sample.json"
        #: Written last: a run is finished when this exists.
        self.results = self.path / "results.json"

    def settings(self, overrides: Sequence[str] = ()) -> Settings:
        if not self.config.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no config.yaml")
        return load_settings(self.config, overrides)

    def require_finished(self) -> None:
        self.settings()
        if not self.results.is_file():
            raise UserError(f"the run in {self.path} has not finished; its training command resumes it")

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
        write_text(self.config, to_yaml(settings))

    def _check(self, settings: Settings) -> None:
        if self.config.exists():
            changed = differences(self.settings(), settings)
            if changed:
                lines = "".join(f"\n  {key}: {old} there, {new} here" for key, (old, new) in changed.items())
                raise UserError(
                    f"{self.path} holds a run with other settings:{lines}\n"
                    "Repeat its settings to resume it, or choose another run.dir."
                )
            return
        for file in (self.metrics, self.checkpoint, self.pretrained, self.model, self.episodes, self.results):
            if file.exists():
                raise UserError(f"{self.path} has a {file.name} but no config.yaml; choose another run.dir")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent) + "\n")
