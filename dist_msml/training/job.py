"""What the phases of a training run share: its settings, data, ranks, progress and records."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from dist_msml.core.errors import UserError
from dist_msml.core.stop import StopRequest
from dist_msml.core.world import World
from dist_msml.data.dataset import Dataset
from dist_msml.runs.checkpoint import Checkpoint, Progress
from dist_msml.runs.folder import RunFolder
from dist_msml.runs.metrics import MetricsFile
from dist_msml.settings import Settings
from dist_msml.training.engines.base import Engine
from dist_msml.training.tracker import Tracker


@dataclass
class Job:
    settings: Settings
    world: World
    dataset: Dataset
    folder: RunFolder
    state: Checkpoint
    stop: StopRequest
    #: Only rank 0 has these two.
    metrics: MetricsFile | None = None
    tracker: Tracker | None = None
    #: Settings to try if the present phase diverges.
    cures: list[str] = field(default_factory=list)

    @property
    def progress(self) -> Progress:
        return self.state.progress

    def log(self, row: dict[str, Any]) -> None:
        if self.metrics:
            self.metrics.append(row)

    def save(self, model: nn.Module, engine: Engine | None = None) -> None:
        """Replace the checkpoint, unless that would replace good weights with broken ones."""
        optimizer = engine.optimizer_state() if engine else {}

        def write() -> None:
            assert self.metrics
            weights = model.state_dict()
            if not all(value.isfinite().all() for value in (*weights.values(), *optimizer.values())):
                raise self.diverged("weights are")
            self.progress.metrics_bytes = self.metrics.sync()
            Checkpoint(self.progress, weights, optimizer, self.state.best).save(self.folder.checkpoint)

        self.world.from_leader(write)

    def diverged(self, subject: str) -> UserError:
        kept = (
            f" The last good checkpoint is {self.folder.checkpoint}."
            if self.folder.checkpoint.exists()
            else ""
        )
        cures = [*self.cures, *["precision=fp32"] * self.world.bf16]
        return UserError(
            f"the {subject} not finite by {self.progress.phase} step {self.progress.step}.{kept} "
            f"In a new run.dir, try {' or '.join(cures or ['a lower learning rate'])}."
        )
