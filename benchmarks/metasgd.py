"""Times a second-order Meta-SGD step, forward and backward, beside learn2learn, higher and torch.func.vmap.

    python -m benchmarks.metasgd [--device cuda] [--tasks 8] [--json FILE]

All run the network of `metasgd_paper` in float32, from the same weights, on the same tasks. A library that
is not installed is left out, and named.
"""

import argparse
import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Row, Work, compare, report, sized
from benchmarks.kernels import graphed
from benchmarks.metasgd_rivals import Rival, WrittenOutNorm, as_rival
from benchmarks.peak import arithmetic, with_share_of_peak
from dist_msml.core.hardware import torch_settings
from dist_msml.core.process import keep_freed_memory
from dist_msml.core.world import single_process
from dist_msml.data.tasks import Tasks
from dist_msml.evaluation.runner import TaskRunner
from dist_msml.methods import build_method, resolve
from dist_msml.methods.metasgd import MetaSGD
from dist_msml.settings import EpisodeSettings, Settings
from dist_msml.settings.recipes import load_settings

Forward = Callable[[Tasks], Tensor]
LIBRARIES = ("learn2learn", "higher")
SHAPES = [(5, 1), (5, 15), (20, 15)]  # ways, and queries of each


def make_tasks(
    count: int, shape: EpisodeSettings, device: torch.device, dtype: torch.dtype
) -> tuple[Tasks, Tensor]:
    """Noisy copies of a pattern for each class, and the labels of a task's queries."""
    generator, support = torch.Generator().manual_seed(0), shape.ways * shape.shots
    labels = torch.arange(shape.ways).repeat(shape.shots + shape.queries)
    patterns = torch.randn(count, shape.ways, 28, 28, 1, generator=generator)[:, labels]
    images = (
        (patterns + torch.randn(patterns.shape, generator=generator) / 2).to(device, dtype).movedim(-1, 2)
    )
    labels = labels.to(device)
    return Tasks(images, labels[:support].expand(count, -1), shape.ways), labels[support:]


def step(model: nn.Module, forward: Forward, at_once: int, tasks: Tasks, answers: Tensor) -> Tensor:
    """Leaves the mean query loss's gradient in `model`, and returns the logits."""
    model.zero_grad()
    outputs = []
    for images, labels in zip(tasks.images.split(at_once), tasks.labels.split(at_once), strict=True):
        logits = forward(Tasks(images, labels, tasks.ways))
        loss = F.cross_entropy(logits.flatten(0, 1), answers.repeat(len(logits)))
        (loss * len(logits) / len(tasks)).backward()
        outputs.append(logits.detach())
    return torch.cat(outputs)


def gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


def check(name: str, ours: list[Tensor], theirs: list[Tensor], tolerance: float) -> None:
    a, b = (torch.cat([part.flatten() for part in parts]) for parts in (ours, theirs))
    if not (error := float((a - b).norm() / b.norm())) < tolerance:
        raise AssertionError(f"{name} differ from ours by {error:.1e} of their size")


def checked_steps(
    settings: Settings, count: int, dtype: torch.dtype, libraries: list[str], compiled: bool = False
) -> dict[str, Work]:
    """Only float64 can compare gradients: in float32, one ReLU that rounding tips moves them by percents."""
    world = single_process(settings)
    method = build_method(settings).to(world.device, dtype)
    assert isinstance(method, MetaSGD)
    looped, mapped = Rival(method), Rival(method, WrittenOutNorm)
    rivals = {library: (looped, getattr(looped, library), 1) for library in libraries}
    rivals["torch.func.vmap"] = (mapped, mapped.vmap, count)
    if compiled:
        rivals["torch.func.vmap, compiled"] = (mapped, torch.compile(mapped.vmap), count)
    data = make_tasks(count, settings.episode, world.device, dtype)
    shape = settings.episode
    at_once = TaskRunner(method, resolve(settings).data, world).tasks_at_once(
        shape.ways * shape.shots, shape.ways * shape.queries, shape.ways
    )
    ours = partial(step, method, lambda tasks: method(tasks, [1])[0], at_once, *data)
    steps: dict[str, Work] = {"dist-msml": ours}
    logits, exact = ours(), dtype == torch.float64
    for name, (rival, forward, size) in rivals.items():
        steps[name] = theirs = partial(step, rival, forward, size, *data)
        check(f"the logits of {name}", [logits], [theirs()], 1e-9 if exact else 0.02)
        if exact:
            gradients = list(map(gradient, rival.parameters()))
            check(f"the gradients of {name}", as_rival(method, gradient), gradients, 1e-9)
    return steps


def measure(device: torch.device, ways: int, queries: int, count: int, compiled: bool) -> Iterator[Row]:
    chosen = [f"episode.ways={ways}", f"episode.queries={queries}", f"device={device.type}", "precision=fp32"]
    libraries = [library for library in LIBRARIES if importlib.util.find_spec(library)]
    for library in set(LIBRARIES) - set(libraries):
        print(f"{library} is not installed, and is left out", file=sys.stderr)
    checked_steps(load_settings("metasgd_paper", [*chosen, "episode.queries=1"]), 2, torch.float64, libraries)
    steps = checked_steps(load_settings("metasgd_paper", chosen), count, torch.float32, libraries, compiled)
    flop = arithmetic(steps["torch.func.vmap"])
    if device.type == "cuda":  # as `train` takes a step there
        graphs = {f"{name}, CUDA graph": graphed(steps[name]) for name in ("dist-msml", "torch.func.vmap")}
        steps = graphs | steps
    work = f"Meta-SGD step, {count} tasks, {ways}-way 1-shot, {queries} queries"
    rows = compare(work, steps, device, rounds=5, warmup=int(device.type == "cuda"))
    return with_share_of_peak(rows, flop, device, "fp32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tasks", type=int, help="in a step; by default 4 on a CPU and 16 on a GPU")
    parser.add_argument("--compiled", action="store_true", help="also time vmap under torch.compile")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    device = torch.device(options.device)
    keep_freed_memory()
    count = options.tasks or sized(4 if device.type == "cpu" else 16, 2)
    with torch_settings(device, exact=True, deterministic=False):
        groups = (measure(device, *shape, count, options.compiled) for shape in sized(SHAPES, SHAPES[:1]))
        report((row for group in groups for row in group), device, options.json)


if __name__ == "__main__":
    main()
