"""Runs a step on the `meta` device, counts its work, and models from that its time on H100s with NVLink.

The constants below are assumptions, and the times are not measurements.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peak import FORMULAS
from benchmarks.workloads import Workload
from dist_msml.core.world import World

GPUS = 8
FLOP_COUNTS = FlopCounterMode(custom_mapping=FORMULAS).flop_registry
FLOPS = {torch.bfloat16: 500e12, torch.float32: 50e12, torch.float64: 30e12}
MEMORY_BYTES, MEMORY_SPEED = 80e9, 2.5e12
KERNEL_SECONDS, LAUNCH_SECONDS = 2e-6, 10e-6  # the least that an operation takes the GPU, and its host
LINK_SECONDS, LINK_SPEED = 30e-6, 300e9  # the least that a collective takes, and a ring's bytes a second
INNER_STEP_SECONDS = 10e-6  # in the Triton kernel, forward and again backward
FLAG_SECONDS = 300e-6  # the hosts agree on whether to stop


class Message(NamedTuple):
    size: int  # bytes
    start: float  # on the GPU's clock


class Timeline(TorchDispatchMode):
    """An operation takes as long as its arithmetic or its memory traffic. The host queues work ahead."""

    def __init__(self) -> None:
        super().__init__()
        self.restart()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or `torch.compile` would step aside for this mode."""
        return True

    def restart(self) -> None:
        self.host = self.gpu = self.link = self.flop = 0.0
        self.launches = self.bytes = 0
        self.messages: list[Message] = []

    @property
    def collectives(self) -> int:
        return len(self.messages) + 1  # the hosts' flag

    @property
    def seconds(self) -> float:
        return max(self.host, self.gpu)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, Tensor) and t.is_meta]
        if tensors and not operation.is_view and "empty" not in operation.name():
            count = FLOP_COUNTS.get(operation.overloadpacket)
            flop = count(*args, **kwargs or {}, out_val=result) if count else 0
            # An operation that works in place names its result twice, and so counts a read and a write.
            size = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
            if "batch_norm" in operation.name() and any(value is True for value in args):  # it is training
                size += args[0].nbytes * (2 if "backward" in operation.name() else 1)  # a pass for the sums
            self.flop += flop
            self.launch(flop and flop / FLOPS[args[0].dtype], size)
        return result

    def launch(self, arithmetic_seconds: float, size: int = 0) -> None:
        seconds = max(KERNEL_SECONDS, arithmetic_seconds, size / MEMORY_SPEED)
        self.launches, self.bytes = self.launches + 1, self.bytes + size
        self.host, self.gpu = self.host + LAUNCH_SECONDS, self.gpu + seconds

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


class InnerLoop(torch.autograd.Function):
    """Stands in for the Triton kernels, which run the head's inner loop on a GPU in one launch each way."""

    @staticmethod
    def forward(ctx: Any, timeline: Timeline, stages: tuple[int, ...], *inputs: Tensor) -> Tensor:
        ctx.launch, start = partial(timeline.launch, stages[-1] * INNER_STEP_SECONDS), inputs[2]
        ctx.save_for_backward(*inputs)
        ctx.launch()
        return start.new_empty(len(start), len(stages), *start.shape[1:])

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        ctx.launch()
        return None, None, *map(torch.zeros_like, ctx.saved_tensors)


@dataclass(frozen=True)
class ModelledWorld(World):
    bf16: bool = True
    timeline: Timeline = field(default_factory=Timeline)

    @property
    def work_bytes(self) -> int:
        return int(MEMORY_BYTES) // 3

    def autocast(self) -> Any:
        return Autocast() if self.bf16 else nullcontext()

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        return self.timeline.send(tensor.nbytes, 2) if self.size > 1 else lambda: None

    def sum(self, tensor: Tensor) -> Tensor:
        self.start_sum(tensor)()
        return tensor

    def gather(self, own: Tensor) -> Tensor:
        self.timeline.send(self.size * own.nbytes, 1)()
        return own.new_empty(self.size, len(own)).clone()  # PyTorch copies the rows out of NCCL's buffer


def second_call(step: Callable[[], object], timeline: Timeline) -> Timeline:
    """The first makes the optimizers' state."""

    def descend(*inputs: Tensor, loop: Any) -> Any:
        return InnerLoop.apply(timeline, loop.stages, *inputs)

    with mock.patch("msml_kernels.span_torch.descend", descend):
        step()
        timeline.restart()
        with timeline:
            step()
    return timeline


def modelled_step(recipe: str, phase: str, *overrides: str, ranks: int = GPUS) -> Timeline:
    """A step of rank 0, which has a largest share."""
    world = ModelledWorld(torch.device("meta"), size=ranks, bf16="precision=fp32" not in overrides)
    load = Workload(recipe, *overrides, world=world)
    timeline = second_call(load.stepper(getattr(load, phase)()), world.timeline)
    timeline.host += FLAG_SECONDS * (ranks > 1)
    return timeline
