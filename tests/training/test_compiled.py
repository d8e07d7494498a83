"""Compiled and replayed steps are the plain ones. Without a GPU, a replay runs the step's code again."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from benchmarks.workloads import Workload
from dist_msml.core.world import World
from dist_msml.training import compiling
from dist_msml.training.engines import cuda_graph
from dist_msml.training.engines.base import DataParallel
from dist_msml.training.engines.compiled import Compiled, fuse_backbone

GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not GPU, reason="there is no GPU")
SMALL = (
    *("data.size=16", "data.resize=20", "model.backbone=wrn-10-1", "model.dropout=0.2", "precision=fp32"),
    *("pretrain.batch=32", "pretrain.ghost_batch=8", "train.tasks_per_step=2", "train.queries=2"),
    "deterministic=true",
)
CASES = {
    "muon": ("msml_mini_cpu", "pretraining"),
    "parts": ("msml_paper_1shot", "pretraining", "pretrain.parts=2", "pretrain.ghost_batch=None"),
    "stiefel-head": ("msml_paper_1shot", "meta_training"),
    "queries": ("msml_mini_cpu", "meta_training", "method.use_queries=true", "model.dropout=0"),
    "filters": ("msml_omniglot", "meta_training", "train.ways=5", "model.options=None"),
    "metasgd": ("metasgd_omniglot", "meta_training", "model.options=None"),
}
if GPU:
    CASES |= {
        name: ("meta_trained_cpu", "meta_training", f"method.name={name}", "model.options=None")
        for name in ("meta-baseline", "r2d2", "matching", "relation", "feat", "frn", "reptile", "mtl")
    }
    CASES["r2d2-5shot"] = (*CASES["r2d2"], "episode.shots=5")


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    def record(work):
        result = work()
        return lambda: result.copy_(work()), result

    if not GPU:
        monkeypatch.setattr(cuda_graph, "record", record)
        for module in ("methods.base", "training.objectives.pretraining"):
            monkeypatch.setattr(f"dist_msml.{module}.fastest_update", lambda _: {"fused": True})


def build(recipe, phase, *overrides):
    load = Workload(recipe, *SMALL, *overrides)
    return load, getattr(load, phase)()


def trained(case, fuse=False, graph=False, change=lambda phase: None):
    """The losses and the change of all weights, over five steps with a falling learning rate."""
    load, phase = build(*case)
    change(phase)

    def weights():
        return torch.cat([value.flatten() for value in phase.update.model.state_dict().values()])

    start, engine = weights(), DataParallel(phase.update, load.world)
    if fuse or graph:
        engine = Compiled(phase.update, load.world, phase.fusable if fuse else None, graph, resumed=False)
    losses = []
    with load.world.arithmetic():
        for factor, micro_batches in zip((0.1, 0.2, 0.05, 0.1, 0.01), phase.batches(0), strict=False):
            engine.scale_learning_rates(factor)
            losses.append(engine.step(micro_batches)[0])
    return torch.stack(losses), weights() - start


def assert_same(found, expected, tolerance=1e-2):
    for value, plain in zip(found, expected, strict=True):
        assert (value - plain).norm() < tolerance * plain.norm()


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_are_the_plain_ones(name, capsys):
    assert_same(trained(CASES[name], graph=True), trained(CASES[name]))
    assert "without a CUDA graph" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["muon", "filters"])
def test_a_backbone_with_dropout_compiles_to_one_graph_that_takes_the_same_steps(name, monkeypatch, capsys):
    counter, real = CompileCounter(), torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda net, **options: real(net, **options | {"backend": counter}))
    assert_same(trained(CASES[name], fuse=True), trained(CASES[name]))
    assert counter.frame_count == 1
    assert "not compiled" not in capsys.readouterr().err


def test_it_is_one_graph_without_a_plain_step_first_as_on_several_ranks():
    counter, (load, phase) = CompileCounter(), build(*CASES["muon"])
    torch.compiler.reset()
    fuse_backbone(phase.fusable, counter)
    DataParallel(phase.update, load.world).step(next(phase.batches(0)))
    assert counter.frame_count == 1


def test_a_compiler_that_computes_something_else_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda net, **_: lambda images: net(images.flip(2)))
    assert_same(trained(CASES["muon"], fuse=True), trained(CASES["muon"]))
    assert "The backbone is not compiled: the " in capsys.readouterr().err


def test_a_replay_that_computes_something_else_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(cuda_graph, "record", lambda work: (lambda: None, 2 * work()))
    assert_same(trained(CASES["muon"], graph=True), trained(CASES["muon"]))
    assert "without a CUDA graph: the loss differs" in capsys.readouterr().err


def test_a_replay_at_another_learning_rate_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(Compiled, "scale_learning_rates", DataParallel.scale_learning_rates)
    assert_same(trained(CASES["stiefel-head"], graph=True), trained(CASES["stiefel-head"]))
    assert "without a CUDA graph: the length of the update differs" in capsys.readouterr().err


def test_micro_batches_run_without_a_graph(capsys):
    case = (*CASES["filters"], "train.micro_batch=4")
    assert_same(trained(case, graph=True), trained(case))
    assert "without a CUDA graph: its tasks are recomputed" in capsys.readouterr().err


@needs_gpu
def test_a_step_that_waits_for_the_gpu_runs_without_a_graph(capsys):
    def wait(phase):
        phase.fusable.register_forward_hook(
            lambda _net, _images, features: features + 0 * features.sum().item()
        )

    assert_same(trained(CASES["muon"], graph=True, change=wait), trained(CASES["muon"]))
    assert "without a CUDA graph" in capsys.readouterr().err


class Counting(torch.nn.Identity):
    """Stands for a user's layer, which may keep state in Python."""


@pytest.mark.parametrize(
    ("overrides", "ranks", "plug_in", "expected"),
    [
        ((), 1, False, (True, True)),
        (("pretrain.epochs=1",), 1, False, (False, False)),
        (("pretrain.epochs=2",), 1, False, (False, True)),
        (("model.activation_checkpointing=true",), 1, False, (False, True)),
        ((), 1, True, (True, False)),
        ((), 2, False, (False, False)),
        (("compile=none",), 1, False, (False, False)),
        (("compile=fuse", "pretrain.epochs=1"), 1, False, (True, False)),
        (("compile=graphs", "pretrain.epochs=1"), 1, True, (True, True)),
    ],
)
def test_auto_compiles_only_what_is_safe_and_repays_it(overrides, ranks, plug_in, expected, monkeypatch):
    load = Workload("msml_mini", *overrides, world=World(torch.device("meta")))
    phase = load.pretraining()
    phase.steps = 37 * load.settings.pretrain.epochs  # as on mini-ImageNet
    if plug_in:
        phase.update.model.add_module("own", Counting())
    monkeypatch.setattr(compiling, "Compiled", lambda _update, _world, net, graph, _: (bool(net), graph))
    monkeypatch.setattr(compiling, "build_engine", lambda *_: (False, False))
    assert compiling.engine_for(phase, load.settings, World(torch.device("cuda"), size=ranks)) == expected
