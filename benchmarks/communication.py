"""Counts what a training step computes and sends, and models from that its efficiency on 8 GPUs.

    python -m benchmarks.communication

The counts are those of the trainer's own step, run on the `meta` device as one rank of 1 and of 8. The times
are a model, not a measurement: the constants below are assumptions about H100s on NVLink.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.workloads import Workload
from dist_msml.core.world import World

GPUS = 8
FLOPS = {torch.bfloat16: 500e12, torch.float32: 50e12, torch.float64: 30e12}
MEMORY_BYTES, MEMORY_SPEED = 80e9, 2.5e12
KERNEL_SECONDS, LAUNCH_SECONDS = 2e-6, 10e-6  # the least that an operation takes the GPU, and its host
LINK_SECONDS, LINK_SPEED = 30e-6, 300e9  # the least that a collective takes, and a ring's bytes a second
FLAG_SECONDS = 300e-6  # the hosts agree on whether to stop


class Message(NamedTuple):
    size: int  # bytes
    start: float  # on the GPU's clock


class Timeline(TorchDispatchMode):
    """An operation takes as long as its arithmetic or its memory traffic. The host queues work ahead."""

    def __init__(self) -> None:
        super().__init__()
        self.restart()

    def restart(self) -> None:
        self.host = self.gpu = self.link = 0.0
        self.messages: list[Message] = []
        self.launches = 0

    @property
    def collectives(self) -> int:
        return len(self.messages) + 1  # the hosts' flag

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, Tensor) and t.is_meta]
        if tensors and not operation.is_view and "empty" not in operation.name():
            count = flop_registry.get(operation.overloadpacket)
            arithmetic = count(*args, **kwargs or {}, out_val=result) / FLOPS[args[0].dtype] if count else 0
            traffic = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors) / MEMORY_SPEED
            self.gpu += max(KERNEL_SECONDS, arithmetic, traffic)
            self.host += LAUNCH_SECONDS
            self.launches += 1
        return result

    def send(self, size: int, rounds: int) -> Callable[[], None]:
        """Queue a collective that goes round the ring so many times. Returns what waits for it."""
        self.messages.append(Message(size, self.gpu))
        self.host += LINK_SECONDS
        ring = rounds * (GPUS - 1) / GPUS * size / LINK_SPEED
        done = self.link = max(self.link, self.gpu) + LINK_SECONDS + ring

        def wait() -> None:
            self.gpu = max(self.gpu, done)

        return wait


class Autocast(TorchFunctionMode):
    """PyTorch's own passes the `meta` device by."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d:
            args = [value.bfloat16() if isinstance(value, Tensor) else value for value in args]
        return function(*args, **kwargs or {})


@dataclass(frozen=True)
class ModelledWorld(World):
    timeline: Timeline = field(default_factory=Timeline)

    @property
    def work_bytes(self) -> int:
        return int(MEMORY_BYTES) // 3

    def autocast(self) -> Any:
        return Autocast()

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        return self.timeline.send(tensor.nbytes, 2) if self.size > 1 else lambda: None

    def sum(self, tensor: Tensor) -> Tensor:
        self.start_sum(tensor)()
        return tensor

    def gather(self, own: Tensor) -> Tensor:
        self.timeline.send(self.size * own.nbytes, 1)()
        return own.new_empty(self.size, len(own))


def modelled_step(recipe: str, phase: str, *overrides: str, ranks: int = GPUS) -> Timeline:
    """The second step of rank 0, which has a largest share."""
    world = ModelledWorld(torch.device("meta"), size=ranks)
    load = Workload(recipe, *overrides, world=world)
    if phase == "pretraining":
        load.enlarge_pool()
    step = load.stepper(getattr(load, phase)())
    step()
    world.timeline.restart()
    with world.timeline:
        step()
    world.timeline.host += FLAG_SECONDS * (ranks > 1)
    return world.timeline


CASES = [
    ("msml_mini", "pretraining"),
    ("msml_mini", "pretraining", "pretrain.batch=512", "pretrain.ghost_batch=64"),
    ("msml_mini", "meta_training"),
    ("msml_mini", "meta_training", "train.tasks_per_step=16"),
    ("msml_paper_1shot", "pretraining"),
    ("msml_paper_1shot", "meta_training"),
]


def main() -> None:
    # PyTorch gives this operation of shared batch norm no shapes on the `meta` device.
    torch.library.impl("aten::batch_norm_update_stats", "Meta", lambda x, mean, var, _: (mean + 0, var + 0))
    print(f"| step | collectives | MB | 1 GPU, ms | {GPUS} GPUs, ms | efficiency | bound by |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for recipe, phase, *overrides in CASES:
        one, many = (modelled_step(recipe, phase, *overrides, ranks=ranks) for ranks in (1, GPUS))
        alone, together = (1e3 * max(step.host, step.gpu) for step in (one, many))
        name = " ".join([f"`{recipe}`", phase.replace("_", "-"), *(f"`{key}`" for key in overrides)])
        print(
            f"| {name} | {len(many.messages) + 1} | {sum(size for size, _ in many.messages) / 1e6:.3g} "
            f"| {alone:.1f} | {together:.1f} | {alone / together / GPUS:.0%} "
            f"| {'launches' if many.host > many.gpu else 'the GPU'} |",
        )


if __name__ == "__main__":
    main()
