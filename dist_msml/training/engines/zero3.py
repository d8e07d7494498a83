"""DeepSpeed at ZeRO stage 3: a rank holds its shard of each block, and a whole block only while that runs.

As at the lower stages, DeepSpeed is given flat parameters: here one for each block and optimizer group.
It partitions, gathers, reduces, offloads and steps them. The blocks say when, in place of DeepSpeed's module
hooks, which need all ranks to run the same layers equally often.
"""

import gc
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dist_msml.core.world import World
from dist_msml.models.blocks import Block, blocks_of
from dist_msml.training.engines.base import Layout, MicroBatch, Update, parameters_of
from dist_msml.training.engines.deepspeed import FlatEngine, Piece
from dist_msml.training.engines.lockstep import Lockstep


class _Flat:
    """Some parameters of one block and one optimizer group, which is None if they are frozen."""

    def __init__(self, parameters: list[nn.Parameter], group: int | None, world: World) -> None:
        self.parameters, self.group, self.device = parameters, group, world.device
        self.layout = Layout([nn.Parameter(torch.empty_like(p, device="meta")) for p in parameters])
        self.size = self.layout.size + -self.layout.size % (Layout.ALIGNMENT * world.size)
        #: DeepSpeed empties it, and keeps this rank's shard.
        self.sharded: Any = nn.Parameter(self.pack(parameters), requires_grad=group is not None)

    @torch.no_grad()
    def pack(self, tensors: Sequence[Tensor] = ()) -> Tensor:
        flat = torch.zeros(self.size, device=self.device)
        for view, tensor in zip(self.layout.views(flat), tensors, strict=False):
            view.copy_(tensor)
        return flat


class _Reduced(torch.autograd.Function):
    """Passes whole weights on, and hands their gradients to `reduce` as soon as all are known."""

    @staticmethod
    def forward(ctx: Any, reduce: Any, _anchor: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.reduce = reduce
        return weights

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        ctx.reduce(gradients)
        return (None,) * (2 + len(gradients))


class Zero3(FlatEngine):
    """What lies outside the blocks stays whole on each rank, with its gradient and optimizer state sharded.

    Until `close`, a block's own parameters hold no values, and the model's `state_dict` gathers them.
    """

    def __init__(self, update: Update, world: World, config: dict[str, Any]) -> None:
        super().__init__(update, world)
        self.groups = {p: n for n, group in enumerate(self.optimizer.param_groups) for p in group["params"]}
        whole = set(parameters_of(update.whole))
        self.blocks: dict[Block, list[_Flat]] = {}
        for block in blocks_of(update.model):
            if private := [p for p in block.private if p not in whole and p.dtype == torch.float32]:
                self.blocks[block] = self._flatten(private)
                for parameter in private:  # NaN, so that a stray use cannot pass
                    parameter.data = parameter.new_full((), math.nan).expand(parameter.shape)
        in_blocks = [flat for flats in self.blocks.values() for flat in flats]
        taken = {p for flat in in_blocks for p in flat.parameters}
        self.resident = self._flatten([p for p in self.groups if p not in taken])
        self.flats = in_blocks + self.resident
        for number, group in enumerate(self.optimizer.param_groups):
            group["params"] = [flat.sharded for flat in self.flats if flat.group == number]
        self.start(nn.ParameterList(flat.sharded for flat in self.flats), config)
        self.zero = self.engine.optimizer
        self.anchor = torch.zeros((), device=world.device, requires_grad=True)
        self.lockstep, self.hooks = Lockstep(world, self._assist), []
        for block in self.blocks:
            block.lend = partial(self._lend, block)
            self.hooks.append(block.module.register_state_dict_post_hook(partial(self._fill_in, block)))
        share = sum(p.numel() for p in taken) / sum(p.numel() for p in update.model.parameters())
        world.say(f"{share:.0%} of the parameters are sharded, in {len(self.blocks)} blocks.")

    def step(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        self.message.buffer.zero_()
        self.zero.set_gradient_accumulation_boundary(False)
        gradients = [flat.pack() for flat in self.resident]
        for flat, gradient in zip(self.resident, gradients, strict=True):
            for parameter, view in zip(flat.parameters, flat.layout.views(gradient), strict=True):
                parameter.grad = view
        self.accumulate(micro_batches, self.message)
        self.lockstep.meet()
        for flat, gradient in zip(self.resident, gradients, strict=True):
            self._reduce(flat, gradient)
        self.zero.independent_gradient_partition_epilogue()
        metrics = self.finish_step()
        for flat in self.resident:
            for parameter, weight in zip(flat.parameters, self._gather(flat), strict=True):
                parameter.grad = None
                parameter.data.copy_(weight)
        return metrics

    def close(self) -> None:
        """The optimizer's state goes first, which makes room for whole weights."""
        self.lockstep.close()
        self.optimizer.state.clear()
        self.destroy()
        del self.engine, self.zero
        gc.collect()
        for hook in self.hooks:
            hook.remove()
        for block, flats in self.blocks.items():
            block.lend = dict
            for flat in flats:
                for parameter, weight in zip(flat.parameters, self._gather(flat), strict=True):
                    parameter.data = weight
                flat.sharded = None

    def pieces(self) -> Iterator[Piece]:
        flats, names = {flat.sharded: flat for flat in self.flats}, {p: n for n, p in self.named.items()}
        for (sharded,), shard in zip(
            self.zero.fp16_groups, self.zero.fp32_partitioned_groups_flat, strict=True
        ):
            yield Piece(flats[sharded].layout, shard, [names[p] for p in flats[sharded].parameters])

    def _flatten(self, parameters: list[nn.Parameter]) -> list[_Flat]:
        members: dict[int | None, list[nn.Parameter]] = {}
        for parameter in parameters:
            members.setdefault(self.groups.get(parameter), []).append(parameter)
        return [_Flat(some, group, self.world) for group, some in members.items()]

    def _lend(self, block: Block) -> dict[nn.Parameter, Tensor]:
        lent: dict[nn.Parameter, Tensor] = {}
        for flat in self.blocks[block]:
            number = self.flats.index(flat)
            self.lockstep.wait_for(2 * number)
            weights = self._gather(flat)
            if flat.group is not None and torch.is_grad_enabled():
                weights = _Reduced.apply(partial(self._hand_in, number), self.anchor, *weights)
            lent |= zip(flat.parameters, weights, strict=True)
        return lent

    def _hand_in(self, number: int, gradients: Sequence[Tensor]) -> None:
        self.lockstep.wait_for(2 * number + 1)
        self._reduce(self.flats[number], self.flats[number].pack(gradients))

    def _assist(self, wish: int) -> None:
        """Wish 2 n gathers flat n, and 2 n + 1 reduces its gradient."""
        flat = self.flats[wish // 2]
        if wish % 2:
            self._reduce(flat, flat.pack())
        else:
            self._gather(flat)

    @torch.no_grad()
    def _fill_in(
        self, block: Block, module: nn.Module, state: dict[str, Tensor], prefix: str, _: Any
    ) -> None:
        """On the host, since the device may not have room for all blocks. One rank may call this alone."""
        lent = self._lend(block)
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if parameter in lent:
                state[prefix + name] = lent[parameter].cpu()

    @torch.no_grad()
    def _gather(self, flat: _Flat) -> list[Tensor]:
        """The memory is freed with the last of these views."""
        flat.sharded.all_gather_coalesced([flat.sharded]).wait()
        weights = flat.layout.views(flat.sharded.data)
        flat.sharded.partition()
        return weights

    @torch.no_grad()
    def _reduce(self, flat: _Flat, gradient: Tensor) -> None:
        """DeepSpeed adds it to the shards' gradients, at the latest when it is handed the next."""
        sharded = flat.sharded
        if sharded.grad is not None:
            self.zero.independent_gradient_partition_epilogue()
        empty, sharded.data = sharded.data, gradient  # a gradient must have its parameter's shape
        sharded.grad = gradient.mul_(self.world.size)  # stage 3 can only average over the ranks
        sharded.data = empty
        self.zero.reduce_ready_partitions_and_remove_grads(sharded)
