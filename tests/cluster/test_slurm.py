"""The shipped batch scripts, on a real SLURM."""

import subprocess

import pytest
import yaml

from dist_msml.runs.checkpoint import Checkpoint
from dist_msml.runs.folder import RunFolder
from tests.cluster.jobs import LONG, assert_same_run, reached, require, wait_for
from tests.cluster.slurm import two_nodes
from tests.support import ROOT, TINY, metrics

ONE_GPU = ["--gres=gpu:1"]


@pytest.fixture(scope="module")
def slurm():
    require("slurmctld", "slurmd", "sbatch", "munged")
    with two_nodes() as cluster:
        yield cluster


def test_the_scripts_pass_shellcheck():
    require("shellcheck")
    scripts = [*ROOT.glob("launch/*.sh"), *ROOT.glob("launch/*.sbatch"), ROOT / ".ci/install-cluster-tools"]
    subprocess.run(["shellcheck", "-x", *scripts], cwd=ROOT, check=True)


@pytest.mark.parametrize("script", sorted(ROOT.glob("launch/*.sbatch")), ids=lambda path: path.name)
def test_each_script_asks_for_a_warning_and_may_be_requeued(script):
    assert {"#SBATCH --signal=B:USR1@180", "#SBATCH --requeue"} <= set(script.read_text().splitlines())


def test_two_nodes_save_requeue_and_end_on_the_same_weights(slurm, tmp_path, long_reference):
    name = """runs/it's a "run" [1] *; $$ ${local_rank} `id`"""
    folder, log = tmp_path / name, (tmp_path / "log").read_text
    job = slurm.submit(tmp_path, ONE_GPU, "multi_node.sbatch", *LONG, f"--run.dir={name}")
    wait_for(lambda: reached(folder, 10) or slurm.show(job, "JobState") == ["FAILED"], explain=log, pause=0.2)
    slurm.call("scancel", "--batch", "--signal=USR1", job)  # what --signal=B:USR1@180 does
    assert slurm.end_state(job) == "COMPLETED", log()
    assert slurm.show(job, "Restarts") == ["1"]
    assert slurm.show(job, "NodeList") == ["n[1-2]"]
    assert log().count("stopped by a signal") == 2
    assert "Resuming from train step" in log()
    assert_same_run(folder, long_reference)
    assert not list((tmp_path / "runs/.jobs").iterdir())


def test_a_signal_during_start_up_requeues_and_a_mistake_does_not(slurm, tmp_path):
    job = slurm.submit(tmp_path, [], "one_node.sbatch", "train.stpes=1")
    wait_for(lambda: slurm.runs("torch.distributed.run"), pause=0.2)
    slurm.call("scancel", "--signal=TERM", job)  # to the ranks alone, as at the start of a grace period
    assert slurm.end_state(job) == "FAILED"
    assert slurm.show(job, "Restarts") == ["1"]
    assert "Did you mean train.steps" in (tmp_path / "log").read_text()


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, tmp_path):
    endless = ["train.steps=100000", "train.checkpoint_every=100000", "run.dir=run"]
    job, log = slurm.submit(tmp_path, [], "one_node.sbatch", *LONG, *endless), (tmp_path / "log").read_text
    wait_for(lambda: reached(tmp_path / "run", 10), explain=log, pause=0.2)
    slurm.call("scancel", job)
    assert slurm.end_state(job) == "CANCELLED"
    assert slurm.show(job, "Restarts") == ["0"]
    progress = Checkpoint.load(RunFolder(tmp_path / "run").checkpoint).progress
    assert progress.phase == "train" and progress.step >= 10, log()


@pytest.mark.parametrize(
    ("kind", "tasks", "expected"),
    [
        ("seeds", "3", {"seed-3": ["seed=3"]}),
        (
            "ablations",
            "0,1,2,7",
            {
                "full-seed-0": ["seed=0", "method.multi_stage=true", "method.geometry=stiefel"],
                "no-stages-seed-0": ["seed=0", "method.multi_stage=false", "method.geometry=stiefel"],
                "no-stiefel-seed-0": ["seed=0", "method.multi_stage=true", "method.geometry=euclidean"],
                "neither-seed-1": ["seed=1", "method.multi_stage=false", "method.geometry=euclidean"],
            },
        ),
    ],
)
def test_each_task_of_an_array_has_its_settings_and_folder(slurm, tmp_path, kind, tasks, expected):
    """What the tasks would train is recorded instead: the other tests start the trainer."""
    recorder = tmp_path / "python"
    recorder.write_text('#!/bin/bash\nprintf "%s\\n" "$@" >"task-$SLURM_ARRAY_TASK_ID"\n')
    recorder.chmod(0o755)
    options = [f"--array={tasks}", f"--export=ALL,PYTHON={recorder}"]
    job = slurm.submit(tmp_path, options, "array.sbatch", kind, *TINY, "run.dir=my runs")
    assert slurm.end_state(job) == "COMPLETED", (tmp_path / "log").read_text()
    for task, (label, varied) in zip(tasks.split(","), expected.items(), strict=True):
        arguments = (tmp_path / f"task-{task}").read_text().split("dist_msml.train\n")[1].splitlines()
        assert arguments == [*TINY, "run.dir=my runs", *varied, f"run.dir=my runs/{label}"]


def test_an_agents_trial_spans_nodes_and_survives_the_time_limit(slurm, tmp_path, server, long_reference):
    sweep = yaml.safe_load((ROOT / "configs/sweeps/ablations.yaml").read_text())
    sweep["command"] = [
        *sweep["command"][:2],
        *LONG,
        "wandb.mode=auto",
        "method.geometry=euclidean",
        "${args}",
    ]
    server.sweep = yaml.safe_dump(sweep)
    values = {"method.geometry": {"value": "stiefel"}, "method.stages": {"value": [2, 4]}}
    server.trials = [{"type": "run", "run_id": "trial1", "program": "", "args": values}]
    folder, log = tmp_path / "runs/demo-trial1", (tmp_path / "log").read_text
    job = slurm.submit(tmp_path, ["--nodes=2"], "sweep_agent.sbatch", "team/dist-msml/sweep1")
    wait_for(lambda: reached(folder, 10) or slurm.show(job, "JobState") == ["FAILED"], explain=log, pause=0.2)
    slurm.call("scancel", "--batch", "--signal=USR1", job)
    assert slurm.end_state(job) == "COMPLETED", log()
    assert slurm.show(job, "Restarts") == ["1"]
    assert_same_run(folder, long_reference)
    assert RunFolder(folder).settings().method.geometry == "stiefel"
    assert list(server.history) == ["trial1"]
    assert server.exit_codes["trial1"][-1] == 0
    assert not server.preempted
    losses = [row["train/loss"] for row in server.history["trial1"] if "train/loss" in row]
    assert losses == [row["loss"] for row in metrics(folder, "train")]
    assert not list((tmp_path / "runs/.jobs").iterdir())
