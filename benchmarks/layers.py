"""Times steps with and without each of our own layers, to show that it is worth its code.

python -m benchmarks.layers [small] [wide] [--json FILE]
"""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Row, Work, compare, run_suites, sized
from benchmarks.workloads import SHRUNK, Workload
from dist_msml.models import convolution, winograd
from dist_msml.models.layers import ConvNorm


def pool_last(layer: ConvNorm, x: Tensor, *_: object) -> Tensor:
    return F.max_pool2d(layer(x), 2)


#: What to replace, so that PyTorch's own operations do the work.
PLAIN = {
    "Winograd's convolution": (winograd, "suits", lambda *_, **__: False),
    "the first block from patches": (ConvNorm, "_pooled_from_patches", pool_last),
    "the second derivative": (convolution._Convolution, "apply", lambda x, w, how: how.convolve(x, w)),
}
STEPS = [
    ("metasgd_omniglot", "meta_training", "train.tasks_per_step=2"),
    ("msml_omniglot", "meta_training"),
    ("msml_mini_cpu", "pretraining"),
]


def without(layer: str, step: Work) -> None:
    with mock.patch.object(*PLAIN[layer]):
        step()


def small(device: torch.device) -> Iterator[Row]:
    for recipe, phase, *overrides in sized(STEPS, STEPS[:1]):
        load = Workload(recipe, f"device={device.type}", "compile=none", *overrides)
        step = load.stepper(getattr(load, phase)())
        rivals: dict[str, Work] = {f"without {layer}": partial(without, layer, step) for layer in PLAIN}
        yield from compare(f"{recipe}, {phase.replace('_', '-')}", {"ours": step} | rivals, device, rounds=5)


def wide(device: torch.device) -> Iterator[Row]:
    """Winograd's convolution gains most on many channels."""
    load = Workload("msml_paper_1shot", f"device={device.type}", "compile=none", "pretrain.batch=32", *SHRUNK)
    step, layer = load.stepper(load.pretraining()), next(iter(PLAIN))
    rivals: dict[str, Work] = {"ours": step, f"without {layer}": partial(without, layer, step)}
    yield from compare("WRN-22-10, pretraining on 32 images", rivals, device, rounds=2, warmup=0)


if __name__ == "__main__":
    run_suites({"small": small, "wide": wide}, __doc__)
