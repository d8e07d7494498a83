"""Tests what a query's logits depend on, instead of taking the method's word for it."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dist_msml.evaluation.runner import TaskRunner

TOLERANCE = 1e-4  # of the logits' spread over the classes


class Coupling(NamedTuple):
    #: Whether they move when the other queries of the task change.
    queries: bool
    #: Whether they move when another task in the batch changes.
    tasks: bool


@torch.no_grad()
def probe(
    runner: TaskRunner, pair: Tensor, labels: Tensor, ways: int, stages: list[int], batched: bool
) -> Coupling:
    """pair [2, s + q, ...] are the inputs of two tasks with these labels [s]. `batched`: both fit."""
    runner, device, s = copy.copy(runner), pair.device, len(labels)
    runner.world = replace(runner.world, bf16=False, deterministic=True)
    one, other = pair

    def logits(*tasks: Tensor) -> Tensor:
        """The first task's. Shapes, rounding and random numbers are the same in calls that are compared."""
        same_draws = torch.random.fork_rng(
            devices=[device] if pair.is_cuda and torch.cuda.is_initialized() else []
        )
        with same_draws, runner.world.arithmetic():
            return runner(torch.stack(tasks), labels.expand(len(tasks), -1), ways, stages)[:, 0]

    def moves_with_queries() -> bool:
        before = logits(one)
        for kept, replaced in ((0, 1), (1, 0)):
            changed = one.clone()
            changed[s + replaced :: 2] = other[s + replaced :: 2]
            if _differ(before[:, kept::2], logits(changed)[:, kept::2]):
                return True
        return False

    world, claimed = runner.world, runner.method.transductive or runner.method.backbone.transductive
    # The first rank takes one question, and the last the other.
    queries = claimed or (world.leader and moves_with_queries())
    tasks = batched and world.rank == world.size - 1 and _differ(logits(one, one), logits(one, other))
    return Coupling(world.any(queries), world.any(tasks))


def _differ(before: Tensor, after: Tensor) -> bool:
    finite = before.nan_to_num(0.0, 0.0, 0.0)
    spread = float((finite.amax(-1) - finite.amin(-1)).median())
    return not torch.allclose(before, after, rtol=1e-6, atol=TOLERANCE * spread, equal_nan=True)
