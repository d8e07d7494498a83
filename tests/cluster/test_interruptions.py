"""Signals, kills, full disks and rival jobs: the run ends as if none had happened."""

import os
import random
import resource
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from dist_msml.runs.checkpoint import Checkpoint
from tests.cluster.jobs import (
    LONG,
    STEP,
    Job,
    assert_same_run,
    before_call,
    pause_at,
    reached,
    signal_at,
    signal_self,
    wait_for,
)
from tests.support import ROOT, metrics

SCORE = "dist_msml.evaluation.scoring:Scorer.score"
PRETRAIN_STEPS = 8
WORK = tuple(f"dist_msml.{name}" for name in ("training", "models", "methods", "evaluation", "core.files"))
WORK += ("dist_msml.runs", "msml_kernels", "torch.optim")


def kill_at_event(moment, count_file=None):
    """Die at call or return number `moment` within the modules of WORK, calls into C included."""
    events = 0

    def watch(frame, *_):
        nonlocal events
        events += frame.f_globals.get("__name__", "").startswith(WORK)
        if events == moment:
            signal_self(signal.SIGKILL)

    if count_file:
        before_call("dist_msml.training.run:headline", 1, lambda: count_file.write_text(str(events)))
    sys.setprofile(watch)


def kill_while_saving(fraction):
    def write_some(path, data):
        with path.open("wb", buffering=0) as file:
            file.write(data[: int(fraction * len(data))])
        signal_self(signal.SIGKILL)

    Path.write_bytes = write_some


def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))


def saved(folder):
    progress = Checkpoint.load(folder / "checkpoint.safetensors").progress
    return progress.phase, progress.step


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference") / "run"
    Job(folder, ranks=2, env={"GLOO_SOCKET_IFNAME": "lo"}).succeed()
    return folder


def test_twenty_kills_at_seeded_moments(tmp_path):
    whole, count = tmp_path / "whole", tmp_path / "events"
    Job(whole, faults={0: partial(kill_at_event, -1, count)}).succeed()
    seeded, events = random.Random(0), int(count.read_text())
    kills, runs, places, torn = 0, 0, set(), 0
    while kills < 20:
        folder = tmp_path / f"run{runs}"
        fault = partial(kill_at_event, seeded.randrange(1, events // 2))
        if kills % 4 == 3:
            fault = partial(kill_while_saving, seeded.random())
        job = Job(folder, faults={0: fault})
        if job.wait() == [0]:
            assert_same_run(folder, whole)
            runs += 1
            continue
        assert job.wait() == [-signal.SIGKILL], job.output
        kills += 1
        torn += any(folder.glob(".*.partial"))
        places.add(saved(folder)[0] if (folder / "checkpoint.safetensors").exists() else "start")
    Job(folder).succeed()
    assert_same_run(folder, whole)
    assert torn >= 5
    assert places >= {"pretrain", "train"}


def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, reference):
    folder = tmp_path / "run"
    for rank, fault, place in [
        (1, signal_at(STEP, 3, signal.SIGTERM), ("pretrain", 3)),
        (0, signal_at(STEP, PRETRAIN_STEPS - 3 + 1, signal.SIGUSR1), ("train", 1)),
        (1, signal_at(SCORE, 1, signal.SIGUSR1), ("train", 3)),  # while it validates
        (0, signal_at(STEP, 2, signal.SIGINT), ("train", 5)),
    ]:
        job = Job(folder, ranks=2, faults={rank: fault})
        assert job.wait() == [1, 1]
        assert job.output.count("stopped by a signal") == 2
        assert saved(folder) == place
    Job(folder, ranks=2).succeed()
    assert_same_run(folder, reference)


def test_a_signal_with_nothing_to_save_stops_at_once(tmp_path, reference):
    folder = tmp_path / "run"
    for target, count in [("dist_msml.training.run:Pool", 1), (SCORE, 4)]:  # decoding, then the final test
        fault = signal_at(target, count, signal.SIGTERM)
        job = Job(folder, ranks=2, faults={0: fault, 1: fault})
        assert job.wait() == [1, 1]
        assert job.output.count("stopped by a signal") == 2
        assert not (folder / "results.json").exists()
    assert saved(folder) == ("train", 6)
    Job(folder, ranks=2).succeed()
    assert_same_run(folder, reference)


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, reference):
    folder = tmp_path / "run"
    job = Job(folder, ranks=2, faults={0: partial(before_call, STEP, PRETRAIN_STEPS + 3, fill_disk)})
    assert job.wait() == [1, 1]
    assert "File too large" in job.output
    assert "Traceback" not in job.output
    assert saved(folder) == ("train", 2)
    assert metrics(folder)[-1]["step"] == 4
    Job(folder, ranks=2).succeed()
    assert_same_run(folder, reference)


@pytest.mark.parametrize("victim", [0, 1])
def test_the_others_end_when_a_rank_dies(tmp_path, victim):
    job = Job(tmp_path / "run", ranks=2, faults={victim: signal_at(STEP, 3, signal.SIGKILL)})
    assert sorted(job.wait()) == [-signal.SIGKILL, 1]
    assert f"rank {1 - victim} lost contact with another rank" in job.output
    assert "Traceback" not in job.output


def test_restarted_ranks_do_not_call_the_dead_ones(tmp_path):
    """torchrun gives every attempt the same store, and either rank may be the first to come back."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    torchrun = {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(store.port)}
    for late in (0, 0, 1):
        faults = {late: partial(time.sleep, 1)}
        job = Job(tmp_path / "run", "data.path=nowhere", ranks=2, faults=faults, env=torchrun)
        wait_for(lambda job=job: job.processes[0].exitcode)
        job.processes[1].kill()
        assert "nowhere" in job.output


def test_a_second_job_cannot_touch_the_folder(tmp_path, reference):
    folder = tmp_path / "run"
    first = Job(folder, ranks=2, faults={0: pause_at(STEP, 3, tmp_path / "paused")})
    wait_for((tmp_path / "paused").exists)
    try:
        before = {file.name: file.read_bytes() for file in folder.iterdir()}
        second = Job(folder)
        assert second.wait() == [1]
        assert "another job is running" in second.output
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == before
    finally:
        (tmp_path / "paused").unlink()
    first.succeed()
    assert_same_run(folder, reference)


def test_torchrun_restarts_a_dead_rank_and_stops_on_a_signal(tmp_path, long_reference):
    folder, log = tmp_path / "run", tmp_path / "log"
    with log.open("w") as file:
        launcher = subprocess.Popen(
            [ROOT / "launch/torchrun.sh", *LONG, f"run.dir={folder}"],
            env=os.environ | {"RANKS_PER_NODE": "2", "MAX_RESTARTS": "1", "PYTHON": sys.executable},
            stderr=file,
        )
    try:
        wait_for(lambda: reached(folder, 30), explain=log.read_text)
        (torchrun,) = psutil.Process(launcher.pid).children()
        torchrun.children()[-1].kill()
        wait_for(lambda: "Resuming" in log.read_text() and reached(folder, 60), explain=log.read_text)
    finally:
        launcher.send_signal(signal.SIGUSR1)
    asked = time.monotonic()
    assert launcher.wait(120) != 0
    assert time.monotonic() - asked < 30
    assert "stopped by a signal" in log.read_text()
    assert metrics(folder, "train")[-1]["step"] <= saved(folder)[1] < 120
    Job(folder, ranks=2, base=LONG).succeed()
    assert_same_run(folder, long_reference)
