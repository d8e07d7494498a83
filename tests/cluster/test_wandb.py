"""One W&B run for a job, whatever happens to the job or to W&B, and the sweeps."""

import json
import os
import random
import signal
import sys
import time

import numpy as np
import pytest
import yaml

from dist_msml.runs.folder import RunFolder, read_json
from dist_msml.settings.recipes import load_settings
from dist_msml.settings.values import to_values
from dist_msml.training import tracker
from tests.cluster.jobs import STEP, Job, pause_at, require, signal_at, wait_for
from tests.cluster.wandb_tools import offline_runs
from tests.support import ROOT, TINY, metrics, run_command

SWEEPS = sorted((ROOT / "configs/sweeps").glob("*.yaml"))


def column(history, key):
    return [row[key] for row in history if key in row]


def test_a_resumed_job_has_one_offline_run_with_everything(tmp_path, monkeypatch, server):
    """The user has not set W&B up."""
    monkeypatch.delenv("WANDB_API_KEY")
    folder = tmp_path / "run"
    Job(folder, "wandb.mode=auto", ranks=2, faults={1: signal_at(STEP, 11, signal.SIGTERM)}).wait()
    first_id = (folder / "wandb/id").read_text()
    job = Job(folder, "wandb.mode=auto", "wandb.group=mine", ranks=2).succeed()
    assert "wandb" not in job.output.replace(str(tmp_path), "").lower() and "W&B" not in job.output
    assert not any(log.with_suffix(".out").read_text() for log in job.logs)

    assert not server.history
    assert len(list(folder.glob("wandb/offline-run-*"))) <= 2  # one for each start, not for each rank
    run, results = offline_runs(folder)[-1], read_json(folder / "results.json")
    assert (run.id, run.group, run.exit_code) == (first_id, "mine", 0)
    assert to_values(RunFolder(folder).settings()).items() <= run.config.items()
    for key in (
        "loss",
        "loss_after_2",
        "loss_after_4",
        "manifold_distance",
        "tasks_per_second",
        "peak_memory_gb",
    ):
        assert column(run.history, f"train/{key}") == [row[key] for row in metrics(folder, "train")]
    assert column(run.history, "pretrain/step") == [2, 4, 6, 8]
    assert column(run.history, "val/accuracy_after_4") == column(run.history, "val/accuracy")
    assert run.axes["inner/*"] == "inner/step"
    curve = zip(column(run.history, "inner/step"), column(run.history, "inner/accuracy"), strict=True)
    assert {str(step): accuracy for step, accuracy in curve} == results["accuracy_by_step"]
    assert column(run.history, "final/test_accuracy") == [results["accuracy"]]
    assert run.summary["results/data_hash"] == results["data_hash"]


def test_online_a_resume_sends_each_step_once(tmp_path, server):
    folder = tmp_path / "run"
    paused = Job(folder, "wandb.mode=auto", faults={0: pause_at(STEP, 11, tmp_path / "paused")})
    wait_for(lambda: (tmp_path / "paused").exists() and "/runs/" in paused.output)
    os.kill(paused.processes[0].pid, signal.SIGUSR1)
    (tmp_path / "paused").unlink()
    run = (folder / "wandb/id").read_text()
    assert paused.wait() == [1]
    assert server.preempted == {run}
    job = Job(folder, "wandb.mode=auto", "train.log_every=1").succeed()
    assert f"/runs/{run}" in job.output
    assert list(server.history) == [run]
    assert column(server.history[run], "train/step") == [2, 4, 5, 6]
    assert server.exit_codes[run] == [1, 0]


def test_a_run_made_without_wandb_can_be_sent_later(tmp_path, server):
    Job(tmp_path / "run", "wandb.mode=disabled").succeed()
    assert not server.history
    run_command([sys.executable, "-m", "dist_msml.training.wandb_mirror", tmp_path / "run"])
    (history,) = server.history.values()
    assert column(history, "train/step") == [2, 4, 6]


def test_a_refusing_server_leaves_an_offline_run(tmp_path, server):
    server.mood = "refuses"
    job = Job(tmp_path / "run", "wandb.mode=online").succeed()
    assert "W&B records offline" in job.output
    (run,) = offline_runs(tmp_path / "run")
    assert column(run.history, "train/step") == [2, 4, 6]


def impatient():
    tracker.PATIENCE["finished"] = 1


def test_a_hanging_server_delays_neither_training_nor_a_save(tmp_path, server):
    server.mood = "hangs"
    folder = tmp_path / "run"
    stopped = Job(folder, "wandb.mode=online", faults={0: signal_at(STEP, 11, signal.SIGTERM)})
    assert stopped.wait() == [1]
    assert time.time() - (folder / "checkpoint.safetensors").stat().st_mtime < 20
    job = Job(folder, "wandb.mode=online", faults={0: impatient}).succeed()
    assert "Resuming from train step 3" in job.output
    assert "may be incomplete" in job.output
    assert [row["step"] for row in metrics(folder, "train")] == [2, 4, 6]


def test_a_wandb_that_does_not_import_costs_nothing(tmp_path):
    (tmp_path / "wandb.py").write_text("raise RuntimeError('broken')")
    job = Job(tmp_path / "run", "wandb.mode=auto", env={"PYTHONPATH": str(tmp_path)}).succeed()
    assert "may be incomplete" in job.output
    assert "broken" in (tmp_path / "run/wandb/mirror.log").read_text()


def trials(path, count=100):
    """What W&B's own scheduler would try."""
    require("sweeps")
    import sweeps

    sweep = yaml.safe_load(path.read_text())
    assert sweeps.schema_violations_from_proposed_config(sweep) == []
    random.seed(0)
    np.random.seed(0)
    found = sweeps.next_runs(sweep, [], validate=True, n=count if sweep["method"] == "grid" else 5)
    return sweep, [json.loads(json.dumps(trial.config)) for trial in found if trial]


def agent_command(sweep, trial):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    at = sweep["command"].index("${args}")
    return [
        *sweep["command"][:at],
        *create_sweep_command_args({"args": trial})["args"],
        *sweep["command"][at + 1 :],
    ]


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.stem)
def test_every_trial_is_valid_and_scored_on_validation_classes(path):
    sweep, found = trials(path)
    assert sweep["metric"]["name"] == "final/val_accuracy"
    assert len(found) == {"prior_weight": 13, "ablations": 4, "search": 5}[path.stem]
    for trial in found:
        _, _, _, recipe, *overrides = agent_command(sweep, trial)
        values = to_values(load_settings(recipe, overrides))
        assert {key: values[key] for key in trial} == {key: entry["value"] for key, entry in trial.items()}
        assert (values["eval.split"], values["data.train_on"]) == ("val", "train")


def test_a_trial_under_torchrun_leaves_one_run_with_its_values(tmp_path):
    from wandb.sdk.lib.config_util import save_config_file_from_dict

    sweep, (trial, *_) = trials(ROOT / "configs/sweeps/search.yaml")
    # A recipe file may name a run.dir, which all trials would then share.
    tiny = load_settings("demo", [*TINY, "wandb.mode=auto", "run.dir=sweep", "train.steps=2"])
    (tmp_path / "tiny.yaml").write_text(yaml.safe_dump(tiny.model_dump()))
    (tmp_path / "launch").symlink_to(ROOT / "launch")
    sweep["command"][sweep["command"].index("--config") + 1] = "tiny.yaml"
    save_config_file_from_dict(str(tmp_path / "trial.yaml"), trial)
    agent = {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1", "WANDB_SWEEP_PARAM_PATH": "trial.yaml"}
    environment = os.environ | agent | {"RANKS_PER_NODE": "2", "PYTHON": sys.executable}
    assert "Ranks: 2" in run_command(agent_command(sweep, trial), cwd=tmp_path, env=environment).stderr

    folder = tmp_path / "sweep/trial1"
    (run,) = offline_runs(folder)
    assert (run.id, run.sweep) == ("trial1", "sweep1")
    used = to_values(RunFolder(folder).settings())
    for key, entry in trial.items():
        assert run.config[key] == used[key] == entry["value"]
    metric = sweep["metric"]["name"]
    assert column(run.history, metric) == [read_json(folder / "results.json")["accuracy"]]
    assert not any("test" in key for row in run.history for key in row)
