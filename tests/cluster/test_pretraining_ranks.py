"""Pretraining with ghost batch norm on many numbers of ranks, which are threads here."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import torch

from benchmarks.workloads import Workload
from dist_msml.core.world import World
from dist_msml.training import muon
from dist_msml.training.plan import make_plan
from tests.support import tiny_settings

SMALL = (
    "model.backbone=wrn-10-1",
    "data.size=16",
    "data.resize=16",
    "pretrain.batch=35",
    "pretrain.ghost_batch=4",
    "pretrain.lr=0.01",
    "pretrain.muon_lr=0.01",
)


@dataclass(frozen=True)
class Threads(World):
    def gather(self, own):
        barrier, table = self.control
        table[self.rank] = own
        barrier.wait()
        whole = torch.stack(table)
        barrier.wait()
        return whole

    def sum(self, tensor):
        return tensor.copy_(self.gather(tensor).sum(0))

    def start_sum(self, tensor):
        """A gradient that is sent before it is complete loses the rest."""
        sent = tensor.clone()
        return lambda: tensor.copy_(self.sum(sent))


def pretrain(ranks, *overrides):
    """Each rank's weights, running statistics and losses after two steps."""
    control = threading.Barrier(ranks, timeout=60), [None] * ranks
    worlds = (Threads(torch.device("cpu"), rank=rank, size=ranks, control=control) for rank in range(ranks))
    loads = [Workload("msml_mini", *SMALL, *overrides, world=world) for world in worlds]
    phases = [load.pretraining() for load in loads]

    def run(load, phase):
        step = load.stepper(phase)
        return {"losses": torch.stack([step(), step()])} | phase.update.model.state_dict()

    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(run, loads, phases))


@pytest.fixture(scope="module")
def alone():
    return pretrain(1)[0]


@pytest.mark.parametrize(("ranks", "parts"), [(2, 1), (2, 3), (3, 1), (4, 1), (8, 1), (11, 1)])
def test_any_number_of_ranks_takes_the_same_steps(alone, monkeypatch, ranks, parts):
    monkeypatch.setattr("dist_msml.training.engines.buckets.LEAST_SPLIT", 0)
    first, *others = pretrain(ranks, f"pretrain.parts={parts}")
    torch.testing.assert_close(first, alone, atol=2e-5, rtol=0)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)


def test_each_filter_is_orthogonalised_on_one_rank(monkeypatch):
    calls, even_out = [], muon.even_out
    monkeypatch.setattr(muon, "even_out", lambda x: calls.append(threading.get_ident()) or even_out(x))
    pretrain(1)
    once = len(calls)
    pretrain(4)
    assert len(calls) == 2 * once and len(set(calls[once:])) == 4


def test_a_run_says_when_it_has_more_ranks_than_groups():
    world = World(torch.device("cpu"), size=11)
    plan = make_plan(tiny_settings(), world)
    assert "3 of 11 ranks will be idle in pretraining" in plan.describe(world)
    assert "idle" not in plan.describe(replace(world, size=8))
