"""Times two CPU ranks beside one, each with one thread. The ratio in a "one rank" row is the speed-up.

    python -m benchmarks.ranks [task] [pretraining] [scoring] [--json FILE]

It starts the ranks itself. While the first works alone, the second sleeps. The peak memory is the first's.
"""

import io
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial

import torch

from benchmarks.harness import Row, compare, run_suites, sized
from benchmarks.processes import on_two_ranks
from benchmarks.workloads import SHRUNK, Workload, stand_in_data
from dist_msml.core.world import World, join_world
from dist_msml.evaluation.scoring import Scorer
from dist_msml.settings.recipes import load_settings

SCORED = (20, sized(50, 25))  # classes, and images in each

#: Does some work on a world's ranks, and returns its loss.
Work = Callable[[], float]


def task(world: World) -> Work:
    load = Workload("msml_paper_1shot", *SHRUNK, world=world)
    step = load.stepper(load.meta_training())
    return lambda: float(step())


def pretraining(world: World) -> Work:
    load = Workload("msml_mini_cpu", *SHRUNK, world=world)
    step = load.stepper(load.pretraining())
    return lambda: sum(float(step()) for _ in range(3))


def scoring(world: World) -> Work:
    load = Workload("msml_mini_cpu", *SHRUNK, f"eval.episodes={sized(2000, 4)}", world=world)
    scorer = Scorer(
        stand_in_data(*SCORED), load.settings.eval, load.settings.episode, load.settings.data, world
    )

    def score() -> float:
        scorer.source = None  # so that it embeds the images again
        return scorer.score(load.method).loss

    return score


CASES: dict[Callable[[World], Work], tuple[str, int]] = {
    task: ("a one-task step of msml_paper_1shot", 2),
    pretraining: ("three pretraining steps of msml_mini_cpu", 5),
    scoring: (f"scoring msml_mini_cpu on {SCORED[0] * SCORED[1]:,} images", 3),
}


def suite(build: Callable[[World], Work], world: World, _device: torch.device) -> Iterator[Row]:
    shared, (name, rounds) = build(world), CASES[build]
    if not world.leader:
        while world.any(False):
            shared()
        return

    def together() -> float:
        world.any(True)  # wakes the other rank
        return shared()

    alone = build(replace(world, size=1))
    two, one = together(), alone()
    if not abs(two - one) < (3e-2 if world.bf16 else 2e-3) * one:
        raise SystemExit(f"{name}: the loss is {two} on two ranks, and {one} on one")
    yield from compare(name, {"two ranks": together, "one rank": alone}, "cpu", rounds=rounds, warmup=0)
    world.any(False)


def main() -> None:
    if "RANK" not in os.environ:
        command = on_two_ranks("benchmarks.ranks", *sys.argv[1:])
        sys.exit(
            subprocess.call(command, env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""})
        )
    with (
        join_world(load_settings("msml_mini_cpu")) as world,
        redirect_stdout(sys.stdout if world.leader else io.StringIO()),
    ):
        world.from_leader(lambda: bool(stand_in_data() and stand_in_data(*SCORED)))  # one rank writes them
        run_suites({build.__name__: partial(suite, build, world) for build in CASES}, __doc__)


if __name__ == "__main__":
    main()
