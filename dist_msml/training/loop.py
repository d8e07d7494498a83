"""The one training loop: step, log, validate, save. Pretraining and meta-training are its two phases."""

import math
import resource
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from dist_msml.core.stop import Stopped
from dist_msml.settings import ScheduleSettings
from dist_msml.training.engines.base import Part, Update, build_engine
from dist_msml.training.job import Job

CHECK_EVERY = 50  # the most steps between two looks at the loss, each of which waits for the device


class Phase(ABC):
    steps: int
    update: Update
    #: What a step consumes, and how many: ("tasks", 32).
    consumes: tuple[str, int]

    @abstractmethod
    def batches(self, start: int) -> Iterator[list[Part]]:
        """This rank's parts of every step after `start`."""

    @abstractmethod
    def rate_factor(self, step: int) -> float:
        """The learning rates of the step that follows `step` steps, over their first values."""

    @abstractmethod
    def name_figures(self, figures: list[float]) -> dict[str, float]:
        """The rest of a line of metrics, from the mean figures. Only rank 0 calls this."""

    def validate(self) -> None:  # noqa: B027
        """Called before the first step and after every step. Must do nothing twice after a resume."""


def scheduled(schedule: ScheduleSettings, step: int, steps: int, unit: int = 1) -> float:
    """The rate factor after `step` of `steps` steps. The schedule counts in periods of `unit` steps."""
    warm = min(1.0, (step + 1) / (schedule.warmup * unit + 1))
    if schedule.schedule == "step":
        return warm * schedule.decay ** (step // (schedule.decay_every * unit))
    return warm * (1 + math.cos(math.pi * step / steps)) / 2 if schedule.schedule == "cosine" else warm


class Loop:
    def __init__(self, job: Job, phase: Phase) -> None:
        self.job, self.phase, self.progress = job, phase, job.progress
        self.engine = build_engine(phase.update, job.world, job.settings)
        if job.state.optimizer:
            self.engine.load_optimizer_state(job.state.optimizer)
            job.state.optimizer = {}
        totals = self.progress.totals or [0.0] * phase.update.figures
        self.totals: Tensor = torch.tensor(totals, device=job.world.device)
        self.clock, self.clocked_step = time.perf_counter(), self.progress.step

    def run(self) -> None:
        with self.job.stop.deferred():
            try:
                self._steps()
            except Stopped:
                self._save()
                raise

    def _steps(self) -> None:
        progress, phase, every = self.progress, self.phase, self.job.settings.train
        self._validate()
        with self.job.world.progress(progress.phase, phase.steps, "step", progress.step) as bar:
            for parts in phase.batches(progress.step):
                self.job.stop.check()
                rate = self.engine.scale_rates(phase.rate_factor(progress.step))
                self.totals += self.engine.step(parts)
                progress.step += 1
                progress.unlogged += 1
                last = progress.step == phase.steps
                if last or progress.step % every.log_every == 0:
                    bar.set_postfix(loss=f"{self._log(rate):.3f}", refresh=False)
                elif progress.step % CHECK_EVERY == 0:
                    self._finite_totals()
                bar.update()
                self._validate()
                if last or progress.step % every.checkpoint_every == 0:
                    self._save()

    def _finite_totals(self) -> list[float]:
        """The figures are summed over the ranks already, so all ranks stop together."""
        totals = self.totals.tolist()
        if not math.isfinite(totals[0]):
            raise self.job.diverged("loss is")
        return totals

    def _log(self, rate: float) -> float:
        progress = self.progress
        figures = [total / progress.unlogged for total in self._finite_totals()]
        unit, count = self.phase.consumes
        speed = count * (progress.step - self.clocked_step) / (time.perf_counter() - self.clock)
        if self.job.world.leader:
            row = {"phase": progress.phase, "step": progress.step, **self.phase.name_figures(figures)}
            memory = peak_memory_gb(self.job.world.device)
            self.job.log(row | {"lr": rate, f"{unit}_per_second": speed, "peak_memory_gb": memory})
        self.totals.zero_()
        progress.unlogged = 0
        self.clock, self.clocked_step = time.perf_counter(), progress.step
        return figures[0]

    def _validate(self) -> None:
        started = time.perf_counter()
        self.phase.validate()
        self.clock += time.perf_counter() - started

    def _save(self) -> None:
        self.progress.totals = self._finite_totals()
        self.job.save(self.phase.update.model, self.engine)


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )
