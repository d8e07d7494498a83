"""Counts the arithmetic of whole recipes, and models from it their time on one H100.

    python -m benchmarks.arithmetic

It counts the products of direct convolutions and of matrices, on the `meta` device, for a data set of
mini-ImageNet's size. The minutes come from the model in `benchmarks.timeline`, and leave out start-up.
"""

import torch

from benchmarks.harness import sized
from benchmarks.timeline import ModelledWorld, Timeline, modelled_step
from benchmarks.workloads import Workload
from dist_msml.evaluation.fitting import MOST_IMAGES

BASE_CLASSES, BASE_IMAGES, SCORED_IMAGES, BATCH = 64, 38_400, 9_600 + 12_000, 512
RFS = (
    *("model.backbone=resnet12", "model.mirror=false", "data.size=32", "data.resize=32", "train.steps=0"),
    *("pretrain.scale=1", "pretrain.epochs=90", "pretrain.batch=64", "pretrain.muon_lr=None"),
)
CASES = {
    **{f"`{name}`": (name,) for name in ("msml_cifar_fs_cpu", "msml_mini_cpu", "msml_cifar_fs", "msml_mini")},
    "RFS on CIFAR-FS: ResNet-12, 90 epochs": ("msml_cifar_fs_cpu", *RFS),
}


def whole_run(recipe: str, *overrides: str) -> list[tuple[Timeline, float]]:
    """Each kind of step, and how often it is taken."""
    world = ModelledWorld(torch.device("meta"))
    load = Workload(recipe, *overrides, world=world)
    pretrain, train, backbone = load.settings.pretrain, load.settings.train, load.method.backbone
    with torch.no_grad(), world.autocast(), world.timeline:
        backbone(torch.empty(BATCH, *backbone.image_shape, device="meta"))
    embedding, embedded = world.timeline, SCORED_IMAGES + 2 * MOST_IMAGES  # centring, and the linear probe
    steps = [
        (
            modelled_step(recipe, "pretraining", *overrides, ranks=1),
            pretrain.epochs * (BASE_IMAGES // pretrain.batch),
        )
    ]
    if train.steps:
        steps.append((modelled_step(recipe, "meta_training", *overrides, ranks=1), train.steps))
        if not backbone.has_dropout:  # each image is then embedded once in each of three rotations
            embedded += 3 * BASE_CLASSES * (train.images_per_class or BASE_IMAGES // BASE_CLASSES)
    return [*steps, (embedding, embedded / BATCH)]


def main() -> None:
    print("| recipe | PFLOP | of which pretraining | modelled H100 minutes |\n|---|--:|--:|--:|")
    for name, case in list(CASES.items())[: sized(None, 1)]:
        steps = whole_run(*case)
        flop = [step.flop * count / 1e15 for step, count in steps]
        minutes = sum(step.seconds * count for step, count in steps) / 60
        print(f"| {name} | {sum(flop):.3g} | {flop[0]:.3g} | {minutes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
