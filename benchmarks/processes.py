"""Runs the commands as a user would, on generated photos, and notes their time and memory."""

import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Row

# A small process of its own, since a child's peak memory starts at its parent's.
STOPWATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", f"dist_msml.{arguments[0]}", *map(str, arguments[1:])]


def on_two_ranks(*arguments: object) -> list[str]:
    """`arguments` are a module's name and its own."""
    launch = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc_per_node=2 -m --"
    return [sys.executable, "-m", *launch.split(), *map(str, arguments)]


def timed(work: str, case: str, *arguments: object) -> Row:
    """One run of one of our commands."""
    return timed_program(work, case, command(*arguments))


def timed_program(work: str, case: str, words: list[str]) -> Row:
    """Start-up included, with the peak resident memory of its largest process."""
    done = subprocess.run([sys.executable, "-S", "-c", STOPWATCH, *words], capture_output=True)
    if done.returncode:
        raise SystemExit(f"{work} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
    seconds, kibibytes = map(float, done.stdout.split())
    return Row(work, case, seconds * 1e3, 0.0, 1.0, kibibytes * 1024 / 1e6, 1)


def write_photos(folder: Path, classes: int, images: int) -> Path:
    """Class folders of distinct 84 x 84 JPEGs, about the size of mini-ImageNet's."""
    with ProcessPoolExecutor() as workers:
        list(workers.map(partial(_write_class, folder, images), range(classes)))
    return folder


def _write_class(folder: Path, images: int, index: int) -> None:
    random = np.random.default_rng(index)
    look = random.integers(200, size=(1, 1, 3))
    scene = Image.fromarray((look + random.integers(56, size=(64, 64, 3))).astype(np.uint8)).resize(
        (256, 256)
    )
    (folder / f"class{index:04d}").mkdir(parents=True)
    for number, place in enumerate(random.choice(172 * 172, images, replace=False)):
        x, y = divmod(int(place), 172)
        scene.crop((x, y, x + 84, y + 84)).save(folder / f"class{index:04d}" / f"{number}.jpg")
