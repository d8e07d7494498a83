"""Runs the commands as a user would, on generated photos, and notes their time and memory."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Row


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", f"dist_msml.{arguments[0]}", *map(str, arguments[1:])]


def timed(work: str, case: str, *arguments: object) -> Row:
    """One run, start-up included, with the peak resident memory of its largest process."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command(*arguments), stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        took = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{work} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    return Row(work, case, took * 1e3, 0.0, 1.0, usage.ru_maxrss * 1024 / 1e6, 1)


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
