"""How long training waits for images that come by byte range from a server with 30 ms of latency.

Every run starts with an empty cache, on a set so large that most images of a step are new.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Row, run_suites, seconds, sized
from benchmarks.processes import command, write_photos
from benchmarks.workloads import SHRUNK, Workload
from dist_msml.data.dataset import open_dataset
from dist_msml.data.pool import Pool

LATENCY = 0.03
STEPS = sized(15, 2)
CASES = [("msml_omniglot", "meta_training"), ("msml_mini_cpu", "pretraining")]
GPU_CASES = [("msml_paper_1shot", "meta_training")]


class TimedPool(Pool):
    waits: list[float]

    def stream(self, batches: Iterable[np.ndarray], *, once: bool = False) -> Iterator[Tensor]:
        start = time.perf_counter()
        for images in super().stream(batches, once=once):
            self.waits.append(time.perf_counter() - start)
            yield images
            start = time.perf_counter()


def run(
    recipe: str, phase: str, location: str, cache: Path, device: torch.device
) -> tuple[list[float], list[float], Tensor]:
    """The time of each step, the part of it spent waiting for images, and the losses."""
    load = Workload(recipe, f"device={device.type}", *SHRUNK)
    with mock.patch.dict(os.environ, DIST_MSML_CACHE=str(cache), no_proxy="127.0.0.1"):
        pool = TimedPool(open_dataset(location), ["train"], load.settings.data, load.pool.budget, device)
        load.pool, pool.waits = pool, []
        step, losses = load.stepper(getattr(load, phase)()), []
        times = [seconds(lambda: losses.append(step()), device) for _ in range(1 + STEPS)]
    return times, pool.waits[-len(times) :], torch.stack(losses)


def waiting(device: torch.device) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        data, caches = Path(scratch, "data"), (Path(scratch, f"cache{n}") for n in itertools.count())
        photos = write_photos(Path(scratch, "photos"), 50, sized(500, 20))
        subprocess.run(command("prepare", photos, "--out", data), check=True, stdout=subprocess.DEVNULL)
        serve = [sys.executable, "-m", "benchmarks.slow_server", str(data), str(LATENCY)]
        with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout
            url = server.stdout.readline().strip()
            for recipe, phase in sized(CASES + GPU_CASES * (device.type == "cuda"), CASES[1:]):
                cache = next(caches)
                times, waits, losses = run(recipe, phase, url, cache, device)
                local_times, _, local_losses = run(recipe, phase, str(data), next(caches), device)
                cached_times, _, _ = run(recipe, phase, url, cache, device)
                if not torch.allclose(losses, local_losses, rtol=0 if device.type == "cpu" else 0.05, atol=0):
                    raise SystemExit(f"{recipe} has other losses on streamed images than on local ones")
                step = statistics.mean(times[1:])
                for name, samples in {
                    "step, streamed": times[1:],
                    f"waiting within it ({sum(waits[1:]) / sum(times[1:]):.1%})": waits[1:],
                    "waiting for the first batch": waits[:1],
                    "step, from a local folder": local_times[1:],
                    "step, from the cache": cached_times[1:],
                }.items():
                    mean = statistics.mean(samples)  # A median would hide the stalls.
                    low, high = np.quantile(samples, [0.25, 0.75]).tolist()
                    work = f"{recipe}, {phase.replace('_', '-')}, mean"
                    yield Row(work, name, mean * 1e3, (high - low) / mean, mean / step, None, len(samples))


if __name__ == "__main__":
    run_suites({"waiting": waiting}, __doc__)
