"""What the loop asks of a phase of training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from dist_msml.models.backbone import Backbone
from dist_msml.settings import ScheduleSettings
from dist_msml.training.engines.base import MicroBatch, Update


class Phase(ABC):
    steps: int
    update: Update
    #: What a step consumes, and how many: ("tasks", 32).
    consumes: tuple[str, int]
    #: Settings to try if it diverges.
    cures: list[str]
    #: The backbone, if a step runs it in a way that can be compiled, and on how many images of full size.
    fusable: Backbone | None = None
    images: float = 0

    @abstractmethod
    def batches(self, start: int) -> Iterator[Iterable[MicroBatch]]:
        """This rank's micro-batches of every step after `start`."""

    @abstractmethod
    def learning_rate_factor(self, step: int) -> float:
        """The learning rates of the step that follows `step` steps, over their first values."""

    @abstractmethod
    def name_metrics(self, metrics: list[float]) -> dict[str, float]:
        """The rest of a line of metrics, from the mean metrics. Only rank 0 calls this."""


def scheduled(schedule: ScheduleSettings, step: int, steps: int, unit: int = 1) -> float:
    """The learning rate's factor after `step` of `steps` steps. The schedule's periods have `unit` steps."""
    warm = min(1.0, (step + 1) / (schedule.warmup * unit + 1))
    if schedule.schedule == "step":
        return warm * schedule.decay ** (step // (schedule.decay_every * unit))
    return warm * (1 + math.cos(math.pi * step / steps)) / 2 if schedule.schedule == "cosine" else warm
