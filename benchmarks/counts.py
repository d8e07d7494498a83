"""Counts the launches, bytes and arithmetic of a step on one GPU, for us and for plain PyTorch.

    python -m benchmarks.counts

It needs no GPU: the steps run on the `meta` device. Bytes are what the operations read and write, whatever a
cache would save. Our step includes augmentation, and the plain one starts from images that are ready.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks.fusing import counting_backend
from benchmarks.harness import Work, sized
from benchmarks.metasgd import make_tasks, step
from benchmarks.metasgd_rivals import Rival, WrittenOutNorm
from benchmarks.timeline import ModelledWorld, Timeline, second_call
from benchmarks.training import msml_rivals, plain_pretraining
from benchmarks.workloads import Workload
from dist_msml.methods.metasgd import MetaSGD
from dist_msml.training.engines import cuda_graph
from dist_msml.training.engines.base import DataParallel
from dist_msml.training.engines.compiled import fuse_backbone
from dist_msml.training.phase import Phase


def plain_msml(load: Workload) -> Work:
    return msml_rivals(load)["plain"]


def plain_metasgd(load: Workload) -> Work:
    assert isinstance(load.method, MetaSGD)
    rival, count = Rival(load.method, WrittenOutNorm), load.settings.train.tasks_per_step
    tasks = make_tasks(count, load.settings.episode, load.world.device, torch.float32)
    return partial(step, rival, rival.vmap, count, *tasks)


#: Each with its plain rival, and whether `compile=auto` fuses its backbone on the real data.
CASES: list[tuple[str, str, Callable[[Workload], Work], bool]] = [
    ("msml_paper_1shot", "meta_training", plain_msml, False),
    ("msml_paper_5shot", "meta_training", plain_msml, False),
    ("msml_paper_1shot", "pretraining", plain_pretraining, False),
    ("msml_mini", "pretraining", plain_pretraining, True),
    ("metasgd_paper", "meta_training", plain_metasgd, False),
]


def captured(phase: Phase, world: ModelledWorld) -> Work:
    """A step that draws its batch, copies it into the graph's buffers, and launches the graph."""

    def record(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        return partial(world.timeline.launch, 0), work()

    batches = phase.batches(0)
    with mock.patch.object(cuda_graph, "record", record):
        graph = cuda_graph.StepGraph(DataParallel(phase.update, world).step, list(next(batches)))
    return lambda: graph(list(next(batches)))


def rows(recipe: str, name: str, plain: Callable[[Workload], Work], fuse: bool) -> Iterator[str]:
    def counted(work: Work) -> tuple[int, int, float]:
        counts: Timeline = second_call(work, world.timeline)
        return counts.launches, counts.bytes, counts.flop

    world = ModelledWorld(torch.device("meta"), bf16=plain is not plain_metasgd)
    load = Workload(recipe, world=world)
    phase, backbone = getattr(load, name)(), load.method.backbone
    theirs = counted(plain(load))
    if fuse:
        fuse_backbone(backbone, counting_backend(world.timeline))
    ours, launches = counted(load.stepper(phase)), counted(captured(phase, world))[0]
    label = f"`{recipe}`, {name.replace('_', '-')}"
    for who, (eager, size, flop), graph in ("plain", theirs, ""), ("ours" + ", fused" * fuse, ours, launches):
        yield f"| {label} | {who} | {eager:,} | {graph} | {size / 1e9:.1f} | {flop / 1e12:.2f} |"


def main() -> None:
    print("| step | | launches | once captured | GB | TFLOP |\n|---|---|--:|--:|--:|--:|")
    for case in sized(CASES, CASES[2:]):
        print(*rows(*case), sep="\n", flush=True)


if __name__ == "__main__":
    main()
