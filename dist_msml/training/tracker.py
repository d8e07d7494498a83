"""Weights & Biases, from rank 0. A process of its own copies the run folder there: see wandb_mirror.py.

Training never waits for that process, so a W&B that is slow, unreachable or broken costs it nothing.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Literal

from dist_msml.core.errors import say
from dist_msml.runs.folder import RunFolder
from dist_msml.settings import WandbSettings

Outcome = Literal["finished", "stopped", "failed"]

#: Seconds that W&B gets to finish. A launcher kills a job 30 seconds after it has asked it to stop.
PATIENCE: dict[Outcome, float] = {"finished": 45, "stopped": 10, "failed": 10}


class Tracker:
    def __init__(self, settings: WandbSettings, folder: RunFolder) -> None:
        self.folder, self.log = folder, folder.path / "wandb" / "mirror.log"
        self.process: subprocess.Popen[bytes] | None = None
        mode = os.environ.get("WANDB_MODE") if settings.mode == "auto" else settings.mode
        if mode == "disabled":
            return
        try:
            self.log.parent.mkdir(exist_ok=True)
            with self.log.open("ab") as log:
                self.process = subprocess.Popen(
                    [sys.executable, "-m", "dist_msml.training.wandb_mirror", "--follow", "--", folder.path],
                    stdin=subprocess.PIPE,
                    stdout=2,
                    stderr=log,
                    start_new_session=True,
                    # A sweep's agent offers its W&B service, which is on one node and ends with the agent.
                    env={name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"},
                )
        except OSError as error:
            say(f"W&B did not start, and training goes on without it: {error}")

    def finish(self, outcome: Outcome) -> None:
        if not self.process:
            return
        try:
            self.process.communicate(outcome.encode(), PATIENCE[outcome])
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        if self.process.wait():
            say(f"W&B's copy of this run may be incomplete: see {self.log}. {self.folder.metrics} is whole.")
