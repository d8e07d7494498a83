"""Whole runs in one process: what they write, how they resume, and what they refuse."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dist_msml.core.errors import UserError
from dist_msml.core.world import single_process
from dist_msml.data.dataset import open_dataset
from dist_msml.data.writer import write_arrays
from dist_msml.evaluation.scoring import Scorer
from dist_msml.methods.base import manifold_distance
from dist_msml.methods.stiefel_sgd import StiefelSGD
from dist_msml.runs.trained import load_trained
from dist_msml.settings.recipes import load_settings
from dist_msml.training.engines.base import DataParallel
from dist_msml.training.run import train
from tests.data.layouts import pictures
from tests.support import assert_same_weights, evaluate, last_weights, metrics, peak_bytes, tiny_run

LEARNED = ("method.head_start=learned", "method.learn_step_size=true", "method.prior_weight=learned")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    tiny_run(folder, *LEARNED)
    return folder


def results(folder):
    return json.loads((folder / "results.json").read_text())


def contents(folder):
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"
    }


def repeatable(folder):
    return [{k: v for k, v in row.items() if not k.endswith(("_second", "_gb"))} for row in metrics(folder)]


def crash(monkeypatch, folder, after, *overrides, failure=None):
    """Run until step `after` of both phases together is done. Then die, or go on with `failure`."""
    step, taken = DataParallel.step, []

    def failing(engine, parts):
        taken.append(None)
        if len(taken) <= after:
            return step(engine, parts)
        if failure is None:
            raise ConnectionError
        return step(engine, [lambda part=part: part() * failure for part in parts])

    with monkeypatch.context() as patch, pytest.raises(UserError if failure else ConnectionError) as caught:
        patch.setattr(DataParallel, "step", failing)
        tiny_run(folder, *overrides)
    return str(caught.value)


def test_a_run_folder_holds_what_scripts_rely_on(finished):
    summary = results(finished)
    assert (summary["episodes"], summary["ways"], summary["shots"], summary["split"]) == (20, 5, 1, "test")
    assert summary["transductive"] is False and summary["synthetic"] is True
    assert summary["data_hash"] == open_dataset("synthetic").data_hash
    each = torch.tensor(json.loads((finished / "episodes.json").read_text())["accuracy"])
    assert summary["accuracy"] == pytest.approx(each.mean().item(), abs=1e-3)
    assert summary["ci95"] == pytest.approx(1.96 * each.std().item() / math.sqrt(20), abs=1e-3)
    assert [row["step"] for row in metrics(finished, "pretrain")] == [2, 4, 6, 8]
    assert [row["step"] for row in metrics(finished, "val")] == [0, 3, 6]
    for row in metrics(finished, "train"):
        assert row["tasks_per_second"] > 0
        assert row["loss"] == pytest.approx(0.3 * row["loss_after_2"] + 0.7 * row["loss_after_4"], rel=1e-5)


def test_the_chosen_weights_are_the_best_on_validation_classes(tmp_path):
    harmful = ("pretrain.epochs=4", "train.lr=0.5", "train.schedule=constant")
    summary = tiny_run(tmp_path, *harmful)
    best = max(metrics(tmp_path, "val"), key=lambda row: row["accuracy"])
    assert summary["step"] == best["step"] < 6
    assert evaluate(tmp_path, "eval.split=val", "eval.episodes=10")["accuracy"] == best["accuracy"]


def test_the_last_weights_are_taken_when_validation_classes_are_trained_on(tmp_path):
    summary = tiny_run(tmp_path, "data.train_on=train+val", "model.norm=batch")
    assert (summary["step"], summary["val_accuracy"], summary["transductive"]) == (6, None, True)
    assert not metrics(tmp_path, "val")
    with pytest.raises(UserError, match="trained on"):
        evaluate(tmp_path, "eval.split=val")


def test_the_saved_settings_repeat_the_run(finished, tmp_path):
    assert train(load_settings(finished / "config.yaml", [f"run.dir={tmp_path}"])) == results(finished)
    assert_same_weights(finished, tmp_path)


@pytest.mark.parametrize("after", [1, 5, 8, 11, 13])
def test_a_resume_is_exact_in_either_phase(finished, tmp_path, monkeypatch, after):
    crash(monkeypatch, tmp_path, after, *LEARNED)
    assert tiny_run(tmp_path, *LEARNED) == results(finished)
    assert_same_weights(finished, tmp_path)
    assert repeatable(tmp_path) == repeatable(finished)


def test_meta_sgd_resumes_with_its_step_sizes(tmp_path, monkeypatch):
    whole_network = ("method.name=metasgd", "pretrain.epochs=0", "train.tasks_per_step=1", *LEARNED)
    tiny_run(tmp_path / "whole", *whole_network)
    crash(monkeypatch, tmp_path / "resumed", 3, *whole_network)
    tiny_run(tmp_path / "resumed", *whole_network)
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
    assert last_weights(tmp_path / "resumed")["step_sizes.backbone"].std() > 0


def test_a_result_is_not_passed_off_for_other_data(tmp_path):
    tiny_run(tmp_path / "run", "pretrain.epochs=0", "train.steps=0")
    (tmp_path / "run" / "checkpoint.safetensors").unlink()
    write_arrays(tmp_path / "other", pictures(5, 5, 5, count=4))
    with pytest.raises(UserError, match="on other data"):
        tiny_run(tmp_path / "run", "pretrain.epochs=0", "train.steps=0", f"data.path={tmp_path / 'other'}")


def test_a_folder_in_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tiny_run("~/run", "pretrain.epochs=0", "train.steps=0")
    assert (tmp_path / "run" / "results.json").exists()


@pytest.mark.parametrize("norm", ["frozen", "support"])
def test_scoring_memory_is_flat_in_episodes(finished, monkeypatch, norm):
    monkeypatch.setattr("dist_msml.core.world.CPU_WORK_BYTES", 200_000)
    few, many = (
        peak_bytes(lambda count=count: evaluate(finished, f"model.norm={norm}", f"eval.episodes={count}"))
        for count in ((150, 600) if norm == "frozen" else (5, 20))
    )
    assert many < 1.1 * few


def test_the_memory_budget_changes_nothing(finished, tmp_path):
    assert tiny_run(tmp_path, *LEARNED, "data.memory_gb=0.00001") == results(finished)
    assert_same_weights(finished, tmp_path)


def test_accumulating_parts_equals_one_batch(finished, tmp_path):
    tiny_run(tmp_path, *LEARNED, "train.tasks_per_part=1")
    assert_same_weights(finished, tmp_path, atol=1e-5)


def test_other_settings_are_named_and_overwrite_nothing(finished):
    before = contents(finished)
    with pytest.raises(UserError, match=r"episode\.shots: 1 there, 2 here"):
        tiny_run(finished, *LEARNED, "episode.shots=2")
    assert tiny_run(finished, *LEARNED) == results(finished)
    assert contents(finished) == before


def test_somebody_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(UserError, match=r"no config\.yaml"):
        tiny_run(tmp_path)
    assert contents(tmp_path) == {"results.json": b"mine"}


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_is_named_and_left_alone(finished, tmp_path, damage):
    folder = shutil.copytree(finished, tmp_path / "run")
    (folder / "results.json").unlink()
    data = bytearray((folder / "checkpoint.safetensors").read_bytes())
    data[-20] ^= 1
    (folder / "checkpoint.safetensors").write_bytes(data[:-9] if damage == "cut" else data)
    before = contents(folder)
    with pytest.raises(UserError, match=r"checkpoint\.safetensors is damaged"):
        tiny_run(folder, *LEARNED)
    assert contents(folder) == before


@pytest.mark.parametrize(("after", "phase"), [(3, "pretrain"), (10, "train")])
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(
    finished, tmp_path, monkeypatch, after, phase
):
    message = crash(monkeypatch, tmp_path, after, *LEARNED, failure=math.nan)
    assert f"not finite by {phase} step" in message and "try a lower" in message
    assert all(value.isfinite().all() for value in last_weights(tmp_path).values())
    assert tiny_run(tmp_path, *LEARNED) == results(finished)


def test_the_applied_rate_follows_its_schedule_across_a_resume(tmp_path, monkeypatch):
    schedule = ("train.schedule=step", "train.decay_every=2", "train.log_every=1", "pretrain.lr=0.2")
    crash(monkeypatch, tmp_path, 11, *schedule)
    tiny_run(tmp_path, *schedule)
    assert [row["lr"] for row in metrics(tmp_path, "train")] == pytest.approx(
        [1e-3] * 2 + [5e-4] * 2 + [2.5e-4] * 2
    )
    cosine = [0.1 * (1 + math.cos(math.pi * step / 8)) for step in range(8)]
    assert [row["lr"] for row in metrics(tmp_path, "pretrain")] == pytest.approx(cosine)


@pytest.mark.parametrize("choice", ["none", "subset", "all"])
def test_only_the_chosen_part_of_the_backbone_moves(finished, tmp_path, choice):
    tiny_run(tmp_path, f"pretrain.reuse={finished}", f"train.backbone={choice}")
    after = last_weights(tmp_path)
    for name, before in load_file(finished / "pretrained.safetensors").items():
        trained = "running" not in name and (choice == "all" or (choice == "subset" and before.dim() == 1))
        assert torch.equal(before, after[name]) != trained, name


def test_features_computed_once_train_like_features_computed_at_every_step(finished, tmp_path):
    common = (f"pretrain.reuse={finished}", "train.backbone=none", "train.augment.rotate=0", *LEARNED)
    tiny_run(tmp_path / "once", *common, "model.dropout=0")
    tiny_run(tmp_path / "always", *common, "model.dropout=1e-12")
    assert_same_weights(tmp_path / "once", tmp_path / "always", atol=1e-5)


def test_a_backbone_that_saw_the_scored_classes_is_refused(tmp_path):
    tiny_run(tmp_path / "first", "data.train_on=train+val", "train.steps=0")
    with pytest.raises(UserError, match="trained on 40 of the val classes"):
        tiny_run(tmp_path / "second", f"pretrain.reuse={tmp_path / 'first'}", "eval.split=val")
    assert tiny_run(tmp_path / "third", f"pretrain.reuse={tmp_path / 'first'}")["val_accuracy"] is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("episode.shots=18", r"needs 21 images of a class .* has 20"),
        ("episode.ways=41", "val split of synthetic has 40 classes, and a task needs 41"),
        ("data.path=nowhere", "no data set at nowhere"),
        ("pretrain.reuse=nowhere", "name a run that has pretrained"),
        ("method.name=mslm", "none of msml"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        tiny_run(tmp_path, override)
    assert not contents(tmp_path)


def test_the_transfer_check_is_far_above_chance(tmp_path):
    assert (
        tiny_run(tmp_path, "pretrain.transfer_check=true", "train.steps=0")["transfer_accuracy"]
        > 4 * 100 / 40
    )


def test_evaluation_repeats_the_result_and_takes_other_episodes(finished):
    again = evaluate(finished)
    assert again == {key: results(finished)[key] for key in again}
    more = evaluate(finished, "episode.shots=5", "episode.ways=3", "eval.episodes=7")
    assert (more["shots"], more["ways"], more["episodes"]) == (5, 3, 7)
    assert evaluate(finished, "method.name=protonet")["accuracy"] == pytest.approx(
        again["cosine_baseline"]["accuracy"]
    )
    with pytest.raises(UserError, match="only training uses this"):
        evaluate(finished, "train.lr=1")


@pytest.mark.parametrize("norm", ["frozen", "support", "batch"])
def test_evaluation_leaves_the_model_and_the_random_state_alone(finished, norm):
    run = load_trained(finished, [f"model.norm={norm}", "eval.episodes=5"])
    settings = run.settings
    before = {name: value.clone() for name, value in run.method.state_dict().items()}
    random_state = torch.get_rng_state()
    scorer = Scorer(
        open_dataset("synthetic"), settings.eval, settings.episode, settings.data, single_process(settings)
    )
    assert (scorer.score(run.method).final == scorer.score(run.method).final).all()
    torch.testing.assert_close(run.method.state_dict(), before, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in run.method.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_learned_step_sizes_and_the_head_move_and_survive_loading(finished):
    weights = last_weights(finished)
    assert (weights["log_step_sizes"] != math.log(0.1)).all() and weights["prior_weight"] != 1
    assert weights["bias"].abs().min() > 0
    assert manifold_distance(load_trained(finished).method.weight.detach()) < 1e-5


def test_the_head_stays_on_the_manifold_for_ten_thousand_steps():
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.linalg.qr(torch.randn(64, 5)).Q.contiguous())
    optimizer, start = StiefelSGD([weight], [], 0.01), weight.detach().clone()
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    torch.testing.assert_close(weight.detach(), start, atol=1e-6, rtol=0)
    for _ in range(10_000):
        weight.grad.normal_()
        optimizer.step()
    assert manifold_distance(weight.detach()) < 1e-5
    assert (weight - start).norm() > 1


def test_turned_classes_reach_a_frozen_backbone(tmp_path, monkeypatch):
    frozen = ("pretrain.epochs=0", "train.backbone=none", "model.dropout=0", "train.augment.rotate=0")
    for turned in (False, True):
        tiny_run(tmp_path / str(turned), *frozen, f"train.turn_classes={turned}")
    upright, turned = (metrics(tmp_path / name) for name in ("False", "True"))
    assert upright[0] == turned[0] and upright[0]["phase"] == "val"
    assert upright[1]["loss"] != turned[1]["loss"]
    monkeypatch.setattr("dist_msml.training.objectives.episodes.PLAIN", None)  # so each task is embedded anew
    tiny_run(tmp_path / "anew", *frozen, "train.turn_classes=true")
    losses = [[row["loss"] for row in rows] for rows in (turned, metrics(tmp_path / "anew"))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_classes_that_are_rotations_are_not_turned(tmp_path):
    write_arrays(tmp_path / "data", pictures(5, 5, 5, count=5), rotations=4)
    with pytest.raises(UserError, match="are classes already"):
        tiny_run(tmp_path / "run", f"data.path={tmp_path / 'data'}", "train.turn_classes=true")


def test_a_learned_power_is_kept_and_its_start_cannot_be_changed_afterwards(tmp_path):
    trained = tiny_run(tmp_path, "pretrain.epochs=0", "method.feature_power=0.5")
    assert metrics(tmp_path, "train")[-1]["feature_power"] != metrics(tmp_path, "train")[0]["feature_power"]
    assert evaluate(tmp_path)["loss"] == trained["loss"]
    assert evaluate(tmp_path, "method.feature_power=None")["loss"] != trained["loss"]
    with pytest.raises(UserError, match="only training uses this"):
        evaluate(tmp_path, "method.feature_power=0.7")


def test_learned_step_sizes_can_be_replaced_by_a_set_one(finished):
    run = load_trained(finished, ["method.learn_step_size=false", "method.step_size=0.01"])
    torch.testing.assert_close(run.method.log_step_sizes.exp(), torch.full((4,), 0.01))
