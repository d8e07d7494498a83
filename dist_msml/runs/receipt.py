"""Remembers which run a command has finished, so that repeating it answers without importing torch."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from dist_msml.core.files import cache_dir, write_text
from dist_msml.core.plugins import is_plugin, own_code_hash
from dist_msml.settings import Settings


class Receipt:
    """It holds only while the run's files and all that it was made from are untouched.

    There is none where that cannot be seen from here: for plug-ins, remote data, sweeps and several ranks.
    """

    def __init__(self, settings: Settings) -> None:
        data = settings.data.path or ""
        self.usable = not (
            any(map(is_plugin, (settings.method.name, settings.model.backbone)))
            or not (data == "synthetic" or os.path.isdir(data))
            or {"WANDB_RUN_ID", "WANDB_SWEEP_ID", "RANK"} & os.environ.keys()
        )
        self.inputs = [f"{data}/manifest.json", f"{settings.pretrain.reuse}/pretrained.safetensors"]
        self.inputs += [weights := settings.model.weights or "", weights.rpartition("#")[0]]
        key = json.dumps([settings.model_dump(), os.getcwd(), own_code_hash()], default=str)
        self.path = cache_dir() / "finished" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def read(self) -> str | None:
        with suppress(OSError, ValueError):
            folder, stamps, message = json.loads(self.path.read_bytes())
            if self.usable and stamps == self._stamps(folder):
                return str(message)
        return None

    def write(self, folder: Path, message: str) -> None:
        if self.usable:
            with suppress(OSError):  # a full or read-only cache costs only the shortcut
                self.path.parent.mkdir(parents=True, exist_ok=True)
                write_text(self.path, json.dumps([str(folder), self._stamps(str(folder)), message]))

    def _stamps(self, folder: str) -> list[list[int] | None]:
        files = [
            Path(name).expanduser()
            for name in (f"{folder}/results.json", f"{folder}/config.yaml", *self.inputs)
        ]
        return [[(own := file.stat()).st_size, own.st_mtime_ns] if file.is_file() else None for file in files]
