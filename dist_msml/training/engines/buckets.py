"""Sums a flat gradient over the ranks in a few pieces, each sent once the backward pass has filled it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from dist_msml.core.world import World

MOST_BUCKETS = 5
LEAST_SPLIT = 1 << 20  # elements: fewer travel in about the time that another message takes to start


class Buckets:
    """`flat` starts with the gradients of `parameters`, of these `sizes`, from the last layer to the first.

    Every rank sends every bucket once a step, in order, whatever its graph holds. Each bucket is about half
    of what remains, so that the last, which nothing hides, is small.
    """

    def __init__(
        self, flat: Tensor, parameters: Sequence[nn.Parameter], sizes: Sequence[int], world: World
    ) -> None:
        self.world, cuts, end = world, [0], 0
        self.bucket_of: dict[Tensor, int] = {}
        for parameter, size in zip(parameters, sizes, strict=True):
            rest = len(flat) - cuts[-1]
            if len(cuts) < MOST_BUCKETS and rest > LEAST_SPLIT and 2 * (end - cuts[-1]) >= rest:
                cuts.append(end)
            self.bucket_of[parameter], end = len(cuts) - 1, end + size
        self.pieces = [flat[start:stop] for start, stop in pairwise([*cuts, len(flat)])]
        self._waits: list[Callable[[], object]] = []

    def backward(self, loss: Tensor) -> None:
        """A step's last backward pass. The hooks exist only within it, so no inner gradient meets them."""
        awaited = [0] * len(self.pieces)

        def arrived(bucket: int, _parameter: Tensor) -> None:
            awaited[bucket] -= 1
            while len(self._waits) < len(awaited) and not awaited[len(self._waits)]:
                self._send_next()

        hooks = []
        for leaf in _leaves(loss) if len(self.pieces) > 1 else []:
            if (bucket := self.bucket_of.get(leaf)) is not None:
                awaited[bucket] += 1
                hooks.append(leaf.register_post_accumulate_grad_hook(partial(arrived, bucket)))
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()

    def finish(self) -> None:
        """Send what is left, and wait for all the sums."""
        while len(self._waits) < len(self.pieces):
            self._send_next()
        while self._waits:
            self._waits.pop(0)()

    def _send_next(self) -> None:
        self._waits.append(self.world.start_sum(self.pieces[len(self._waits)]))


def _leaves(loss: Tensor) -> list[Tensor]:
    """What the backward pass will add to, once each. Nothing if a reentrant checkpoint hides part of it."""
    nodes, seen = [loss.grad_fn], {loss.grad_fn, None}
    for node in filter(None, nodes):
        if node.name() == "CheckpointFunctionBackward":
            return []
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return [node.variable for node in nodes if node and hasattr(node, "variable")]
