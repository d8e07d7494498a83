"""Counts a step's collectives and bytes, and models from them the efficiency on many GPUs.

    python -m benchmarks.communication

The counts are those of the trainer's own step, run on the `meta` device. The efficiencies are a model, not a
measurement: ring all-reduces that overlap with nothing, under the assumptions below.
"""

import dataclasses

import torch
from torch import Tensor

from benchmarks.workloads import Workload
from dist_msml.core.world import World

#: For so many GPUs: the seconds that a collective takes at least, and the ring's bytes a second.
LINKS = {8: (30e-6, 300e9), 64: (100e-6, 40e9)}
#: Assumed times on one GPU, for the 128 images of a pretraining batch and for one task.
PRETRAIN_SECONDS, TASK_SECONDS = 12.8e-3, 5e-3


@dataclasses.dataclass(frozen=True)
class CountingWorld(World):
    messages: list[int] = dataclasses.field(default_factory=list)

    def sum(self, tensor: Tensor) -> Tensor:
        self.messages.append(tensor.nbytes)
        return tensor


def messages(phase: str, *overrides: str) -> list[int]:
    """The bytes of each all-reduce in one step of the paper's recipe."""
    world = CountingWorld(torch.device("meta"), size=8)
    load = Workload("msml_paper_1shot", "train.tasks_per_step=8", *overrides, world=world)
    load.stepper(getattr(load, phase)())()
    return world.messages


def efficiency(sizes: list[int], compute: float, gpus: int) -> float:
    latency, bandwidth = LINKS[gpus]
    collectives = len(sizes) + 1  # and the flag on which the ranks agree to stop
    return compute / (compute + collectives * latency + 2 * (gpus - 1) / gpus * sum(sizes) / bandwidth)


def main() -> None:
    # PyTorch gives this operation of shared batch norm no shapes on the `meta` device.
    torch.library.impl("aten::batch_norm_update_stats", "Meta", lambda x, mean, var, _: (mean + 0, var + 0))
    subset, everything = messages("meta_training"), messages("meta_training", "train.backbone=all")
    pretraining = messages("pretraining")
    cases = [
        ("meta-training, a task for each GPU", subset, lambda gpus: TASK_SECONDS),
        ("the same, `train.backbone=all`", everything, lambda gpus: 1.5 * TASK_SECONDS),
        ("pretraining, 128 images for each GPU", pretraining, lambda gpus: PRETRAIN_SECONDS),
        ("pretraining, 128 images in all", pretraining, lambda gpus: PRETRAIN_SECONDS / gpus),
    ]
    print("| step | all-reduces | MB | 8 GPUs (model) | 64 GPUs (model) |\n|---|--:|--:|--:|--:|")
    for name, sizes, compute in cases:
        modelled = " | ".join(f"{efficiency(sizes, compute(gpus), gpus):.0%}" for gpus in LINKS)
        print(f"| {name} | {len(sizes)} | {sum(sizes) / 1e6:.2f} | {modelled} |")


if __name__ == "__main__":
    main()
