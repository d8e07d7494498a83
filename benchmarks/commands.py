"""Times every command from its start to its end, on small and large inputs.

python -m benchmarks.commands [startup] [usage] [photos] [scale] [--json FILE]
"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from benchmarks.harness import Row, compare, run_suites, seconds, sized
from benchmarks.processes import command, on_two_ranks, timed, timed_program, write_photos
from benchmarks.workloads import SHRUNK
from dist_msml import fit_classifier, load
from dist_msml.data.images import find_images
from dist_msml.evaluation.runner import TaskRunner

BRIEF: tuple[str, ...] = ("pretrain.epochs=0", "train.steps=2", "eval.episodes=100", "eval.val_episodes=20")
BRIEF += sized((), (*SHRUNK, "train.steps=0", "pretrain.epochs=1", "eval.episodes=4"))
HEADS = "simpleshot,logistic,baseline++,soft-kmeans,bd-cspn,laplacianshot,tim,alpha-tim,pt-map"


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder that also holds the cache, so that nothing is decoded already."""
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, DIST_MSML_CACHE=f"{name}/cache"):
        yield Path(name)


def first_step(case: str, run: Path, *settings: str) -> Row:
    """Until a pretraining step of `msml_mini_cpu` has been logged. The run is then stopped."""
    metrics = run / "metrics.jsonl"
    logged, start = metrics.stat().st_size if metrics.exists() else 0, time.perf_counter()
    train = command("train", "--config=msml_mini_cpu", f"run.dir={run}", "train.log_every=1", *settings)
    with subprocess.Popen(train, stderr=subprocess.DEVNULL) as process:
        while not (metrics.exists() and metrics.stat().st_size > logged):
            if process.poll() is not None:
                raise SystemExit(f"this failed: {' '.join(train)}")
            time.sleep(0.02)
        took = time.perf_counter() - start
        process.terminate()
    return Row("first step", case, took * 1e3, 0.0, 1.0, None, 1)


def startup(device: torch.device) -> Iterator[Row]:
    """On the prepared set that BENCHMARK_DATA names, or on a stand-in of mini-ImageNet's size."""
    for name in ("train", "evaluate", "prepare", "predict", "report"):
        yield timed("--help", name, name, "--help")
    for name in sized(("torch", "timm"), ()):
        yield timed_program(
            "the least that a command takes", f"import {name}", [sys.executable, "-c", f"import {name}"]
        )
    with scratch() as folder:
        data = os.environ.get("BENCHMARK_DATA") or folder / "data"
        if data == folder / "data":
            timed(
                "prepare",
                "",
                "prepare",
                write_photos(folder / "photos", *sized((100, 600), (30, 20))),
                "--out",
                data,
            )
        settings = (f"data.path={data}", f"device={device.type}", *SHRUNK)
        yield first_step("nothing decoded yet", folder / "first", *settings)
        for case in sized(("a later run", "a resume"), ()):
            yield first_step(case, folder / "second", *settings)


def usage(device: torch.device) -> Iterator[Row]:
    """The small WRN of `msml_mini_cpu`, from 2 ways of 1 shot to 100 ways of 50."""
    with scratch() as folder:
        run, photos = folder / "run", write_photos(folder / "photos", *sized((100, 55), (30, 20)))
        yield timed("prepare", "5,500 images", "prepare", photos, "--out", folder / "data")
        settings = ("--config=msml_mini_cpu", f"data.path={folder / 'data'}", f"device={device.type}", *BRIEF)
        for case in ("2 steps and a test", "the same, finished already"):
            yield timed("train", case, "train", *settings, f"run.dir={run}")
        shapes = [(2, 1, 100), (5, 1, 10_000), (5, 50, 1000), (20, 5, 1000)]
        for ways, shots, episodes in shapes[: sized(None, 1)]:
            shape = (f"episode.ways={ways}", f"episode.shots={shots}", "episode.queries=5")
            case = f"{episodes:,} x {ways}-way {shots}-shot"
            yield timed("evaluate", case, "evaluate", run, *shape, f"eval.episodes={episodes}")
        yield from comparisons(run, folder)
        for ways, shots, queries in [(2, 1, 1), (100, 50, 1000)][: sized(None, 1)]:
            support = write_photos(folder / f"support{ways}", ways, shots)
            wanted = find_images(photos)[:queries]
            case = f"{ways}-way {shots}-shot, {queries:,} images"
            yield timed("predict", case, "predict", run, "--support", support, *wanted)
        yield from python_api(run, folder / "support2", find_images(photos)[:100], device)
        yield timed("report", "1 run", "report", run, "--out", folder / "report.html")


def comparisons(run: Path, folder: Path) -> Iterator[Row]:
    """The features are in the cache, so this times the heads and their tuning."""
    size = sized(["--trials=4", "eval.episodes=300"], ["--trials=1"])
    words = [run, f"--methods={HEADS}", *size, "--out"]
    yield timed("compare", "9 heads", "compare", *words, folder / "alone")
    both = on_two_ranks("dist_msml.compare", *words, folder / "both", "device=cpu")
    yield timed_program("compare", "the same under torchrun, on two CPU ranks", both)


def python_api(run: Path, support: Path, images: list[Path], device: torch.device) -> list[Row]:
    model = load(run)
    classifier = model.adapt(support)
    calls = {
        "classify 1 image": lambda: classifier.predict(images[:1]),
        f"classify {len(images)} images": lambda: classifier.predict(images),
        "adapt, 2-way 1-shot": lambda: model.adapt(support),
        "load a run": lambda: load(run),
    }
    return compare("Python API", calls, device, rounds=3)


def photos(device: torch.device) -> Iterator[Row]:
    """`fit` on DINOv2, from reading the folder to writing the page, beside the part of it that embeds."""
    encode, embedding = TaskRunner.encode, list[float]()

    def timed_encode(runner: TaskRunner, pixels: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        features = encode(runner, pixels).cpu()
        embedding.append(time.perf_counter() - start)
        return features

    with scratch() as folder, mock.patch.object(TaskRunner, "encode", timed_encode):
        images, out = (
            write_photos(folder / "photos", *sized((20, 50), (2, 5))),
            folder / "classifier.safetensors",
        )
        settings = [f"device={device.type}", *sized([], ["data.size=28", "data.resize=28"])]
        yield timed("fit", "10 images", "fit", write_photos(folder / "few", 2, 5), "--out", out, *settings)
        for module in ("timm", "dist_msml.fitting.procedure", "dist_msml.reporting.mistakes"):
            importlib.import_module(module)
        whole = seconds(lambda: fit_classifier(images, out=out, settings=settings), device)
        for name, took in ("embedding", sum(embedding)), ("all of fit", whole):
            yield Row("fit, 1,000 images", name, took * 1e3, 0.0, took / sum(embedding), None, 1)
        yield timed("predict", "1 image", "predict", out, find_images(images)[0])
        yield timed("export", "DINOv2-S", "export", out, "--onnx", folder / "classifier.onnx")


def scale(device: torch.device) -> Iterator[Row]:
    """The data path, on sets far larger than the memory budget."""
    recipe = Path(__file__).with_name("scale.yaml")
    for classes in sized((100, 1000), ()):
        with scratch() as folder:
            case, data, run = f"{600 * classes:,} images", folder / "data", folder / "run"
            yield timed(
                "prepare", case, "prepare", write_photos(folder / "photos", classes, 600), "--out", data
            )
            settings = (f"data.path={data}", f"device={device.type}", f"run.dir={run}")
            work = "decode, pretrain an epoch, 100 steps, test"
            yield timed(work, case, "train", f"--config={recipe}", *settings)
            yield timed("evaluate 10,000 episodes", case, "evaluate", run, "eval.episodes=10000")


SUITES = {suite.__name__: suite for suite in (startup, usage, photos, scale)}

if __name__ == "__main__":
    run_suites(SUITES, __doc__)
