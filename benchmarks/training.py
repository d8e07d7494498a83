"""Times the trainer's steps with WRN-22-10, beside the published algorithm and plain PyTorch.

    python -m benchmarks.training [msml] [published] [pretraining] [testing] [data] [compiled] [--json FILE]

On a CPU a step takes many seconds, so the work is smaller and has fewer rounds.
"""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.baselines import Plain, Published, plain_wrn
from benchmarks.harness import Row, Work, compare, run_suites, sized
from benchmarks.kernels import graphed
from benchmarks.peak import arithmetic, precisions, with_share_of_peak
from benchmarks.workloads import SHRUNK, Workload, stand_in_data
from dist_msml.data.augment import Transform
from dist_msml.evaluation.features import FeatureBank
from dist_msml.evaluation.scoring import Scorer
from dist_msml.methods.base import fastest_update
from dist_msml.methods.msml import MSML
from dist_msml.models.layers import Pass

# Without dropout and augmentation all rivals compute the same numbers, at a size that is quick.
CHECKED = ("model.backbone=wrn-10-2", "model.dropout=0", "precision=fp32", "data.size=40", "data.resize=40")
COMPILED = (
    ("msml_paper_1shot", "meta_training"),
    ("msml_omniglot", "meta_training"),
    ("metasgd_paper", "meta_training"),
    ("msml_mini_cpu", "pretraining"),
    ("msml_mini", "pretraining"),
)


def agree(what: str, found: Tensor, expected: Tensor, tolerance: float = 2e-3) -> None:
    error = float((found - expected).norm() / expected.norm())
    if not error < tolerance:
        raise SystemExit(f"{what} differs from plain PyTorch by {error:.1e}")


def msml_rivals(load: Workload) -> dict[str, Work]:
    phase, method = load.meta_training(), load.method
    assert isinstance(method, MSML)
    draw, s = phase.episodes.draw(range(phase.tasks)), phase.episodes.support
    in_order = draw.places.argsort(1)  # the rivals take one order of labels for all tasks
    (images,) = load.pool.stream([np.take_along_axis(draw.rows, in_order, 1)])
    batch = Transform(load.settings.data, load.world.device)(images)
    labels = torch.from_numpy(draw.labels[0, in_order[0]]).to(load.world.device)
    task = (batch[:, :s], labels[:s], batch[:, s:], labels[s:])
    return {
        "ours": load.stepper(phase),
        "plain": partial(Plain(method, load.world.autocast).step, *task),
        "published": partial(Published(method, nullcontext).step, *task),
    }


def paper(device: torch.device, shots: int, *overrides: str) -> Workload:
    return Workload(f"msml_paper_{shots}shot", f"device={device.type}", *SHRUNK, *overrides)


def check_msml(device: torch.device, *overrides: str) -> None:
    still = ("train.augment.area=None", "train.augment.flip=false", "train.tasks_per_step=2")
    load = paper(device, 1, *CHECKED, *still, "train.fixed_tasks=2", *overrides)
    rivals = msml_rivals(load)
    losses = {name: torch.stack([run(), run()]) for name, run in rivals.items()}  # type: ignore[list-item]
    for name, loss in losses.items():
        agree(f"the loss of {name}, over two steps,", loss, losses["plain"])


def msml(device: torch.device) -> Iterator[Row]:
    """A meta-training step of the paper's recipe."""
    check_msml(device)
    on_gpu = device.type == "cuda"
    for precision, shots, tasks in itertools.product(
        precisions(device), sized((1, 5), (1,)), (1, 8)[: 1 + on_gpu]
    ):
        load = paper(device, shots, f"train.tasks_per_step={tasks}", f"precision={precision}")
        work, rivals = f"MSML step, {tasks} x 5-way {shots}-shot, {precision}", msml_rivals(load)
        flop = arithmetic(rivals["plain"])
        if tasks > 1 or not on_gpu:  # on a CPU it takes minutes: see `published`
            del rivals["published"]
        if on_gpu:
            rivals["plain, CUDA graph"] = graphed(rivals["plain"])
        rows = compare(work, rivals, device, rounds=3 if on_gpu else 1, warmup=2 if on_gpu else 0)
        yield from with_share_of_peak(rows, flop, device, precision)


def published(device: torch.device) -> Iterator[Row]:
    """One step of the algorithm as its paper gives it."""
    rivals = msml_rivals(paper(device, 1))
    del rivals["plain"]
    yield from compare("MSML step, 1 x 5-way 1-shot, once", rivals, device, rounds=0, warmup=0)


def compiled(device: torch.device) -> Iterator[Row]:
    """Steps as the default `compile` takes them on a GPU, beside plain ones."""
    for recipe, phase in sized(COMPILED, COMPILED[3:4]) if device.type == "cuda" else ():
        steps = {}
        for mode in ("auto", "none"):
            load = Workload(recipe, f"device={device.type}", f"compile={mode}", *SHRUNK)
            steps[f"compile={mode}"] = load.stepper(getattr(load, phase)())
        yield from compare(f"{recipe}, {phase.replace('_', '-')}", steps, device, rounds=3, warmup=2)


def check_backbone(device: torch.device, how: Pass) -> None:
    """Features, and the first filter's gradient, which has passed through every layer."""
    backbone = Workload(
        "msml_paper_1shot", f"device={device.type}", *CHECKED, "train.backbone=all"
    ).method.backbone
    plain = plain_wrn(backbone.net).train(how.statistics == "batch")
    images = torch.randn(16, 3, 40, 40, generator=torch.Generator().manual_seed(0)).to(device)
    features = backbone(images, how), plain(images)
    agree("our features", *(value.detach() for value in features))
    nets = backbone, plain
    ours, theirs = (
        torch.autograd.grad(f.sin().sum(), next(n.parameters()))[0]
        for f, n in zip(features, nets, strict=True)
    )
    agree("our gradient", ours, theirs, tolerance=2e-2)  # rounding flips a few ReLUs


def plain_pretraining(load: Workload) -> Work:
    own, device, backbone = load.settings.pretrain, load.world.device, load.method.backbone
    classifier = nn.Sequential(nn.Linear(backbone.features, 1000), nn.ReLU(), nn.Linear(1000, 20)).to(device)
    net = nn.Sequential(plain_wrn(backbone.net), classifier)
    options = fastest_update(device)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True, **options)
    side = own.side(load.settings.data)
    images = torch.randn(own.batch, side, side, 3, device=device).movedim(-1, 1)
    labels = torch.arange(own.batch, device=device) % 20

    def step() -> None:
        optimizer.zero_grad()
        with load.world.autocast():
            loss = F.cross_entropy(net(images).float(), labels)
        loss.backward()
        optimizer.step()

    return step


def pretraining(device: torch.device) -> Iterator[Row]:
    """A pretraining step. An epoch of the paper's recipe is 48,000 images."""
    check_backbone(device, Pass("batch"))
    batch, rounds, warmup = (128, 7, 3) if device.type == "cuda" else (32, 2, 0)
    for precision in precisions(device):
        load = paper(device, 1, f"pretrain.batch={sized(batch, 8)}", f"precision={precision}")
        rivals = {"ours": load.stepper(load.pretraining()), "plain": plain_pretraining(load)}
        rows = compare(
            f"pretraining step, {batch} images, {precision}", rivals, device, rounds=rounds, warmup=warmup
        )
        yield from with_share_of_peak(rows, arithmetic(rivals["plain"]), device, precision)


def testing(device: torch.device) -> Iterator[Row]:
    """10,000 episodes with frozen statistics. A CPU gets fewer images, which leaves less to hide behind."""
    check_backbone(device, Pass())
    dataset = stand_in_data(20, sized(600 if device.type == "cuda" else 25, 25))
    head = (
        "model.norm=frozen",
        "method.head_start=class_means",
        "method.feature_length=10",
        "method.feature_limit=None",
        f"eval.episodes={sized(10_000, 4)}",
    )
    load = paper(device, 1, *head)
    settings, world, backbone = load.settings, load.world, load.method.backbone
    scorer = Scorer(dataset, settings.eval, settings.episode, settings.data, world)
    rows, net, transform = (
        np.arange(len(scorer.pool)),
        plain_wrn(backbone.net).eval(),
        Transform(settings.data, device),
    )

    @torch.no_grad()
    def plain() -> None:
        for images in scorer.pool.stream(
            np.array_split(rows, len(rows) // (500 if device.type == "cuda" else 16))
        ):
            with world.autocast():
                net(transform(images))

    rivals: dict[str, Work] = {
        "embedding once, ours": partial(FeatureBank, backbone, scorer.pool, [rows], settings.data, world),
        "10,000 episodes, ours": partial(scorer.score, load.method),
        "embedding once, plain": plain,
    }
    rounds, warmup = (3, 1) if device.type == "cuda" else (0, 0)
    yield from compare(f"testing on {len(rows):,} images", rivals, device, rounds=rounds, warmup=warmup)


def data_rivals(load: Workload) -> dict[str, Work]:
    phase = load.meta_training()
    ahead, pieces = itertools.tee(piece for _ in itertools.count() for piece in phase.pieces(0))
    stream, count = load.pool.stream(piece.rows for piece in ahead), len(phase.pieces(0))
    return {
        "whole step": load.stepper(phase),
        "drawing, reading and augmenting alone": lambda: [
            phase.runner.transform(*phase.augmented(next(stream), next(pieces))) for _ in range(count)
        ],
    }


def data(device: torch.device) -> Iterator[Row]:
    """All the data work of a step, as a share of the step, with the pool resident and in windows."""
    recipes = ["msml_omniglot"] + ["msml_paper_1shot"] * (device.type == "cuda")
    for recipe, (pool, budget) in itertools.product(
        sized(recipes, ["msml_paper_1shot"]), {"resident": 4, "windows": 0.0004}.items()
    ):
        load = Workload(recipe, f"device={device.type}", f"data.memory_gb={budget}", *SHRUNK)
        yield from compare(f"data, {recipe}, {pool}", data_rivals(load), device, rounds=5, sample_seconds=0.2)


SUITES = {suite.__name__: suite for suite in (msml, published, pretraining, testing, data, compiled)}

if __name__ == "__main__":
    run_suites(SUITES, __doc__)
