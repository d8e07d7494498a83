"""The one training loop: step, log, validate, save. Pretraining and meta-training are its two phases."""

import math
import resource
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

from dist_msml.core.stop import Stopped
from dist_msml.training.compiling import engine_for
from dist_msml.training.job import Job
from dist_msml.training.phase import Phase

CHECK_EVERY = 50  # the most steps between two looks at the loss, each of which waits for the device


class Loop:
    """`validate` is called before the first step and after every step. A resume may repeat a call."""

    def __init__(self, job: Job, phase: Phase, validate: Callable[[], None] = lambda: None) -> None:
        self.job, self.phase, self.progress, self.validate = job, phase, job.progress, validate
        job.cures = phase.cures
        self.engine = engine_for(phase, job.settings, job.world, resumed=self.progress.step > 0)
        if job.state.optimizer:
            self.engine.load_optimizer_state(job.state.optimizer)
            job.state.optimizer = {}
        totals = self.progress.totals or [0.0] * phase.update.metrics
        self.totals: Tensor = torch.tensor(totals, device=job.world.device)
        self.clock, self.clocked_step = time.perf_counter(), self.progress.step

    def run(self) -> None:
        with self.job.stop.deferred():
            try:
                self._steps()
            except Stopped:
                self._save()
                raise
        self.engine.close()
        if self.phase.fusable:
            self.phase.fusable.fused = None

    def _steps(self) -> None:
        progress, phase, every = self.progress, self.phase, self.job.settings.train
        self._validate()
        with self.job.world.progress(progress.phase, phase.steps, "step", progress.step) as bar:
            for micro_batches in phase.batches(progress.step):
                self.job.stop.check()
                lr = self.engine.scale_learning_rates(phase.learning_rate_factor(progress.step))
                self.totals += self.engine.step(micro_batches)
                progress.step += 1
                progress.unlogged += 1
                last = progress.step == phase.steps
                if last or progress.step % every.log_every == 0:
                    bar.set_postfix(loss=f"{self._log(lr):.3f}", refresh=False)
                elif progress.step % CHECK_EVERY == 0:
                    self._finite_totals()
                bar.update()
                self._validate()
                if last or progress.step % every.checkpoint_every == 0:
                    self._save()

    def _finite_totals(self) -> list[float]:
        """The metrics are summed over the ranks already, so all ranks stop together."""
        totals = self.totals.tolist()
        if not math.isfinite(totals[0]):
            raise self.job.diverged("loss is")
        return totals

    def _log(self, lr: float) -> float:
        progress = self.progress
        metrics = [total / progress.unlogged for total in self._finite_totals()]
        unit, count = self.phase.consumes
        speed = count * (progress.step - self.clocked_step) / (time.perf_counter() - self.clock)
        if self.job.world.leader:
            row = {"phase": progress.phase, "step": progress.step, **self.phase.name_metrics(metrics)}
            memory = peak_memory_gb(self.job.world.device)
            self.job.log(row | {"lr": lr, f"{unit}_per_second": speed, "peak_memory_gb": memory})
        self.totals.zero_()
        progress.unlogged = 0
        self.clock, self.clocked_step = time.perf_counter(), progress.step
        return metrics[0]

    def _validate(self) -> None:
        started = time.perf_counter()
        self.validate()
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
