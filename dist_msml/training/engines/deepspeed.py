"""DeepSpeed: it reduces the gradients, and shards them and the optimizer. zero3.py shards the weights too.

It is given one flat parameter for each optimizer group, of which the model's parameters are views. So its
hooks never meet an inner gradient, convolutions keep their memory layout, and every rank sends the same
gradients in the same order, even one with no task. What needs whole matrices stays outside.
"""

import logging
import math
import os
import sys
import weakref
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.core.world import World, join_alone
from dist_msml.settings import DeepSpeedSettings
from dist_msml.training.engines.base import Engine, GradientMessage, Layout, MicroBatch, Update, parameters_of
from dist_msml.training.engines.deepspeed_config import deepspeed_config


class _FlatParameters(nn.Module):
    def __init__(self, layouts: Sequence[Layout]) -> None:
        super().__init__()
        self.flat = nn.ParameterList(layout.pack(layout.parameters) for layout in layouts)

    def forward(self, gradients: Sequence[Tensor]) -> Tensor:
        """A number whose gradients are `gradients`."""
        return torch.stack([a.dot(b) for a, b in zip(self.flat, gradients, strict=True)]).sum()


class Piece(NamedTuple):
    """A flat parameter: its layout, what this rank's optimizer holds of it, and its parameters' names."""

    layout: Layout
    shard: Tensor
    names: list[str]


class FlatEngine(Engine):
    """What all stages share: stepping, and the way between flat shards and a checkpoint's whole tensors."""

    def __init__(self, update: Update, world: World) -> None:
        super().__init__(update, world)
        assert update.optimizer
        self.optimizer = update.optimizer
        self.message = GradientMessage(parameters_of(update.whole), update.metrics, world.device)

    def start(self, module: nn.Module, config: dict[str, Any]) -> None:
        """`module` has the flat parameters, which the optimizer's groups hold by now."""
        zero = config["zero_optimization"]
        self.sharded = zero["stage"] > 0
        self.engine = _initialize(module, self.optimizer, config, self.world)
        self.destroy = weakref.finalize(self, self.engine.destroy)
        self.destroy.atexit = False
        offload = ", with the optimizer on the host" * ("offload_optimizer" in zero)
        self.world.say(f"DeepSpeed: ZeRO stage {zero['stage']}{offload}")

    def finish_step(self) -> Tensor:
        with redirect_stdout(sys.stderr):
            self.engine.step()
        self.world.sum(self.message.buffer)
        if self.update.whole:
            self.update.whole.step()
        # ZeRO skips a step whose gradient's norm is not finite, where the run should end.
        return self.message.metrics * (1.0 if self.engine.was_step_applied() else math.nan)

    @abstractmethod
    def pieces(self) -> Iterator[Piece]: ...

    def _elementwise_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for layout, shard, names in self.pieces():
            for key, value in sorted(self.optimizer.state.get(shard, {}).items()):
                whole = value if key == "step" else self._whole(value)
                if self.world.leader:
                    values = [whole] * len(names) if key == "step" else layout.views(whole.cpu())
                    state |= {f"{name}/{key}": value for name, value in zip(names, values, strict=True)}
        return state

    def _load_elementwise_state(self, state: dict[str, Tensor]) -> None:
        keys = {label.rsplit("/", 1)[1] for label in state}
        for layout, shard, names in self.pieces():
            for key in keys:
                values = [state[f"{name}/{key}"] for name in names]
                if key == "step":  # only a fused optimizer counts on the device
                    device = shard.device if self.optimizer.defaults.get("fused") else "cpu"
                    self.optimizer.state[shard][key] = values[0].to(device, copy=True)
                else:
                    self.optimizer.state[shard][key] = self._own(layout, values, len(shard)).to(shard.device)

    def _whole(self, shard: Tensor) -> Tensor:
        """ZeRO pads a flat parameter, and gives rank r the r-th of its equal pieces."""
        if not self.sharded:
            return shard
        whole = torch.zeros(self.world.size, len(shard), device=self.world.device)
        whole[self.world.rank].copy_(shard)
        return self.world.sum(whole).flatten()

    def _own(self, layout: Layout, values: list[Tensor], size: int) -> Tensor:
        whole = torch.zeros(size * self.world.size if self.sharded else size)
        for view, value in zip(layout.views(whole), values, strict=True):
            view.copy_(value)
        return whole[self.world.rank * size :][:size].clone() if self.sharded else whole


class DeepSpeed(FlatEngine):
    """Stages 0 to 2."""

    def __init__(self, update: Update, world: World, config: dict[str, Any]) -> None:
        super().__init__(update, world)
        self.layouts = [Layout(group["params"]) for group in self.optimizer.param_groups]
        module = _FlatParameters(self.layouts)
        for group, flat in zip(self.optimizer.param_groups, module.flat, strict=True):
            group["params"] = [flat]
        size = sum(layout.size for layout in self.layouts)
        config["zero_optimization"].setdefault("reduce_bucket_size", size)  # else 2 GB
        self.start(module, config)
        for layout, flat in zip(self.layouts, module.flat, strict=True):  # ZeRO has moved them
            for parameter, view in zip(layout.parameters, layout.views(flat.data), strict=True):
                parameter.data = view

    def step(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        self.message.buffer.zero_()
        # Gradients accumulate here, so that a rank reduces once a step, however many micro-batches it has.
        gradients = [layout.new_gradient() for layout in self.layouts]
        self.accumulate(micro_batches, self.message)
        for parameter in self.named.values():
            parameter.grad = None
        with redirect_stdout(sys.stderr):
            self.engine.backward(self.engine(gradients))
        return self.finish_step()

    def pieces(self) -> Iterator[Piece]:
        names = iter(self.named)
        for layout, group in zip(self.layouts, self.optimizer.param_groups, strict=True):
            yield Piece(layout, group["params"][0], [next(names) for _ in layout.parameters])


def check_deepspeed(settings: DeepSpeedSettings, device: torch.device) -> None:
    """Refuse now what would otherwise fail at the first step."""
    config = deepspeed_config(settings)
    deepspeed = _import_deepspeed(device)
    try:
        with redirect_stdout(sys.stderr):
            deepspeed.DeepSpeedConfig(config)
    except (ValueError, TypeError, AssertionError) as error:
        raise UserError(f"DeepSpeed refuses {settings.config}: {error}") from None


def _import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    try:
        with redirect_stdout(sys.stderr):  # its logger keeps the stream that it finds
            import deepspeed
    except ImportError as error:
        raise UserError(f"engine=deepspeed, but DeepSpeed does not load ({error}); use engine=ddp") from None
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # None of its compiled ops is used here. On a CPU it would spend over a minute building one for inference.
    deepspeed.ops.__compatible_ops__ = {}
    return deepspeed


def _initialize(module: nn.Module, optimizer: Any, config: dict[str, Any], world: World) -> Any:
    deepspeed = _import_deepspeed(world.device)
    os.environ.setdefault("LOCAL_RANK", "0")
    join_alone(world.device)
    placement = SimpleNamespace(device_rank=world.device.index or 0)
    with redirect_stdout(sys.stderr):
        return deepspeed.initialize(placement, module, optimizer, config=config)[0]
