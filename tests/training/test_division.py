"""Dividing a step by tasks or by images, and recomputing a task that does not fit."""

import pytest
import torch

from benchmarks.workloads import Workload
from dist_msml.core.world import World
from dist_msml.methods import build_method
from dist_msml.settings.recipes import recipe_names
from dist_msml.training.division import divide
from dist_msml.training.objectives.episodes import training_runner
from tests.support import assert_same_weights, metrics, peak_bytes, tiny_run, tiny_settings


def division(settings, ranks):
    world = World(torch.device("cpu"), size=ranks)
    runner = training_runner(build_method(settings, pretrained=False), settings.train, settings.data, world)
    return divide(runner, settings.train, settings.train_episode)


@pytest.mark.parametrize(
    ("tasks", "ranks", "by_images"),
    [(4, 1, False), (8, 8, False), (63, 8, False), (1, 8, True), (12, 8, True)],
)
def test_images_are_shared_where_tasks_would_leave_ranks_waiting(tasks, ranks, by_images):
    assert division(tiny_settings(f"train.tasks_per_step={tasks}"), ranks).by_images == by_images


def test_a_method_that_adapts_the_backbone_says_which_ranks_idle():
    (line,) = division(tiny_settings("method.name=metasgd"), 8).describe(8, 4)
    assert line.startswith("4 of 8 ranks will be idle")


@pytest.mark.parametrize("recipe", recipe_names())
def test_no_recipe_leaves_a_rank_idle_on_eight(recipe):
    small = ("model.backbone=wrn-10-1", "model.options=None", "model.weights=None", "data.size=16")
    last = World(torch.device("cpu"), rank=7, size=8)  # it has a smallest share
    load = Workload(recipe, *small, "data.resize=16", world=last)
    if load.settings.train.steps:
        assert sum(len(piece.rows) for piece in load.meta_training().pieces(0))
    if load.settings.pretrain.epochs:
        assert sum(len(group) for groups in load.pretraining()._passes() for group in groups)


@pytest.mark.parametrize("trained", ["all", "subset"])
def test_recomputing_in_micro_batches_gives_the_same_steps(tmp_path, capsys, trained):
    chosen = ("pretrain.epochs=0", "train.steps=3", f"train.backbone={trained}", "model.mirror=true")
    tiny_run(tmp_path / "whole", *chosen)
    tiny_run(tmp_path / "cached", *chosen, "train.micro_batch=4")
    assert capsys.readouterr().err.count("recomputed in micro-batches of up to 4 images") == 1
    assert_same_weights(tmp_path / "whole", tmp_path / "cached", atol=2e-5)
    whole, cached = ([row["loss"] for row in metrics(tmp_path / name)] for name in ("whole", "cached"))
    assert cached == pytest.approx(whole, rel=1e-5)


def test_a_task_that_does_not_fit_takes_the_memory_of_a_micro_batch_and_has_equal_gradients(monkeypatch):
    shape = (
        "episode.shots=20",
        "train.ways=20",
        "train.tasks_per_step=1",
        "method.steps=2",
        "method.stages=None",
    )
    chosen = (
        "msml_omniglot",
        *shape,
        "method.stage_weights=None",
        "model.options.width=16",
        "precision=fp32",
        "device=cpu",
    )

    def step():
        load = Workload(*chosen)
        phase = load.meta_training()
        peak = peak_bytes(load.stepper(phase))
        return phase.division, peak, [parameter.grad for parameter in load.method.backbone.parameters()]

    whole, much, expected = step()
    monkeypatch.setattr("dist_msml.core.world.CPU_WORK_BYTES", 3 << 20)
    cached, little, found = step()
    assert cached.recompute and not whole.recompute
    assert little < much / 6
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
