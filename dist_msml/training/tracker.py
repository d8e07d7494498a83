"""Weights & Biases, from rank 0."""

import os
from typing import Any

from dist_msml.run_folder import RunFolder
from dist_msml.settings import Settings


class Tracker:
    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        self.run: Any = None
        mode = (
            os.environ.get("WANDB_MODE", "offline") if settings.wandb.mode == "auto" else settings.wandb.mode
        )
        if mode == "disabled":
            return
        import wandb

        self.run = wandb.init(mode=mode, dir=folder.path, config=settings.model_dump())  # type: ignore[arg-type]

    def log(self, row: dict[str, Any]) -> None:
        if self.run:
            self.run.log({f"{row['phase']}/{key}": value for key, value in row.items() if key != "phase"})

    def finish(self, results: dict[str, Any] | None) -> None:
        if self.run:
            self.run.summary.update(results or {})
            self.run.finish()
