"""Lets ranks that do different work take part in each other's collectives.

Sharded parameters make every run of a block a collective. But a rank may have fewer micro-batches than
another, or none, and rank 0 alone logs and saves. So the ranks first agree, on the host, on whose wish comes
next, and a rank that has none grants the others' until all have none.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist

from dist_msml.core.world import World

NONE = -1


class Lockstep:
    """`assist(n)` does this rank's side of collective n for the sake of others."""

    def __init__(self, world: World, assist: Callable[[int], object]) -> None:
        self.world, self.assist = world, assist
        world.before_collective.append(self.meet)

    def wait_for(self, wish: int) -> None:
        """Return when all ranks are about to do this collective. Higher numbers go first."""
        while (granted := self._highest(wish)) != wish:
            self.assist(granted)

    def meet(self) -> None:
        """Return when no rank has a wish left, so that any other collective can follow."""
        self.wait_for(NONE)

    def close(self) -> None:
        self.meet()
        self.world.before_collective.remove(self.meet)

    def _highest(self, wish: int) -> int:
        highest = torch.tensor(wish)
        if self.world.size > 1:
            dist.all_reduce(highest, dist.ReduceOp.MAX, group=self.world.control)
        return int(highest)
