"""DeepSpeed, at ZeRO stage 0, 1 or 2: it reduces the gradients, and shards them and the optimizer.

It is given one flat parameter for each optimizer group, of which the model's parameters are views. So its
hooks never meet an inner gradient, convolutions keep their memory layout, and every rank sends the same
gradients in the same order, even one with no task. What needs whole matrices stays outside.
"""

import logging
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.core.world import World, join_alone
from dist_msml.settings import DeepSpeedSettings
from dist_msml.training.engines.base import Engine, GradientMessage, Layout, Part, Update, parameters_of
from dist_msml.training.engines.deepspeed_config import deepspeed_config


class _FlatParameters(nn.Module):
    def __init__(self, layouts: Sequence[Layout]) -> None:
        super().__init__()
        self.flat = nn.ParameterList(layout.pack(layout.parameters) for layout in layouts)

    def forward(self, gradients: Sequence[Tensor]) -> Tensor:
        """A number whose gradients are `gradients`."""
        return torch.stack([a.dot(b) for a, b in zip(self.flat, gradients, strict=True)]).sum()


class DeepSpeed(Engine):
    def __init__(self, update: Update, world: World, settings: DeepSpeedSettings) -> None:
        super().__init__(update, world)
        assert update.optimizer
        self.optimizer = update.optimizer
        self.layouts = [Layout(group["params"]) for group in self.optimizer.param_groups]
        module = _FlatParameters(self.layouts)
        for group, flat in zip(self.optimizer.param_groups, module.flat, strict=True):
            group["params"] = [flat]
        config = deepspeed_config(settings)
        zero = config["zero_optimization"]
        zero.setdefault("reduce_bucket_size", sum(layout.size for layout in self.layouts))  # else 2 GB
        self.sharded = zero["stage"] > 0
        self.engine = _initialize(module, self.optimizer, config, world)
        weakref.finalize(self, self.engine.destroy).atexit = False
        for layout, flat in zip(self.layouts, module.flat, strict=True):  # ZeRO has moved them
            for parameter, view in zip(layout.parameters, layout.views(flat.data), strict=True):
                parameter.data = view
        self.message = GradientMessage(parameters_of(update.whole), update.metrics, world.device)
        world.say(f"DeepSpeed: ZeRO stage {zero['stage']}")

    def step(self, parts: Iterable[Part]) -> Tensor:
        self.message.buffer.zero_()
        # Parts add up here, so that ranks with different numbers of them still reduce once a step.
        gradients = [layout.new_gradient() for layout in self.layouts]
        self.accumulate(parts, self.message)
        for parameter in self.named.values():
            parameter.grad = None
        with redirect_stdout(sys.stderr):
            self.engine.backward(self.engine(gradients))
            self.engine.step()
        self.world.sum(self.message.buffer)
        if self.update.whole:
            self.update.whole.step()
        return self.message.metrics.clone()

    def _elementwise_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for layout, shard, names in self._groups():
            for key, value in sorted(self.optimizer.state.get(shard, {}).items()):
                values = [value] * len(names) if key == "step" else layout.views(self._whole(value))
                state |= {f"{name}/{key}": value for name, value in zip(names, values, strict=True)}
        return state

    def _load_elementwise_state(self, state: dict[str, Tensor]) -> None:
        keys = {label.rsplit("/", 1)[1] for label in state}
        nested: dict[int, dict[str, Tensor]] = {}
        for index, (layout, shard, names) in enumerate(self._groups()):
            for key in keys:
                values = [state[f"{name}/{key}"] for name in names]
                value = values[0] if key == "step" else self._own(layout.pack(values), len(shard))
                nested.setdefault(index, {})[key] = value
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": nested})

    def _groups(self) -> Iterator[tuple[Layout, Tensor, list[str]]]:
        """For each group: its layout, what this rank's optimizer holds of it, and its parameters' names."""
        names = iter(self.named)
        for layout, group in zip(self.layouts, self.optimizer.param_groups, strict=True):
            yield layout, group["params"][0], [next(names) for _ in layout.parameters]

    def _whole(self, shard: Tensor) -> Tensor:
        """ZeRO pads a group, and gives rank r the r-th of its equal pieces."""
        if not self.sharded:
            return shard
        whole = shard.new_zeros(self.world.size, len(shard))
        whole[self.world.rank] = shard
        return self.world.sum(whole).flatten()

    def _own(self, whole: Tensor, size: int) -> Tensor:
        piece = whole[self.world.rank * size :][:size] if self.sharded else whole
        return torch.cat([piece, piece.new_zeros(size - len(piece))])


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
