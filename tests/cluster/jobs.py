"""Training jobs to signal and kill. They are forked from a process that has imported torch already."""

import importlib.util
import multiprocessing
import os
import pkgutil
import shutil
import socket
import time
from functools import partial
from pathlib import Path

import pytest

from dist_msml.runs.folder import read_json
from dist_msml.train import main
from tests.support import TINY, assert_same_weights, metrics

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["dist_msml.training.run", "torch._dynamo", "webdataset", "pytest"])

STEP = "dist_msml.training.engines.base:DataParallel.step"
#: Long enough for a signal from outside to come while it trains.
LONG = [*TINY, "train.steps=120", "train.checkpoint_every=25", "eval.val_every=50", "train.tasks_per_step=2"]


def require(*tools):
    """Skip without these programs or modules, except in CI, which must have them."""
    if missing := [tool for tool in tools if not (shutil.which(tool) or importlib.util.find_spec(tool))]:
        reason = f"{', '.join(missing)} not installed: .ci/install-cluster-tools does that"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=240, explain=str, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} seconds in vain\n{explain()}"
        time.sleep(pause)
    return value


def reached(folder, step):
    """Whether a run of LONG has logged this meta-training step."""
    file = Path(folder) / "metrics.jsonl"
    return file.exists() and f'"phase": "train", "step": {step},' in file.read_text()


def before_call(target, count, action):
    """Do `action` just before call number `count` of `target`, named as "module:Class.method"."""
    place, name = target.split(":")
    *owner, name = name.split(".")
    owner = pkgutil.resolve_name(":".join([place, *owner]))
    original, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == count:
            action()
        return original(*arguments, **options)

    setattr(owner, name, counted)


def signal_self(number):
    os.kill(os.getpid(), number)


def signal_at(target, count, number):
    return partial(before_call, target, count, partial(signal_self, number))


def pause_at(target, count, file):
    """Make `file`, and go on when the test has removed it."""
    return partial(before_call, target, count, partial(_pause, file))


def _pause(file):
    file.touch()
    wait_for(lambda: not file.exists())


class Job:
    """`dist-msml train` on some ranks. `faults` maps a rank to what it calls first."""

    def __init__(self, folder, *overrides, ranks=1, faults=None, base=TINY, env=None):
        arguments = [*base, f"run.dir={folder}", *overrides]
        self.logs = [Path(f"{folder}.{time.monotonic_ns()}.{rank}.log") for rank in range(ranks)]
        shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | (env or {})
        self.processes = []
        for rank, log in enumerate(self.logs):
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            self.processes.append(
                FORKS.Process(target=_rank, args=(arguments, own, log, (faults or {}).get(rank)))
            )
            self.processes[-1].start()

    def wait(self):
        """Each rank's exit status."""
        try:
            wait_for(lambda: not any(p.is_alive() for p in self.processes), explain=lambda: self.output)
        finally:
            for process in self.processes:
                process.kill()
        return [process.exitcode for process in self.processes]

    def succeed(self):
        assert not any(self.wait()), self.output
        return self

    @property
    def output(self):
        return "".join(log.read_text() for log in self.logs)


def _rank(arguments, environment, log, fault):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as errors, log.with_suffix(".out").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(errors.fileno(), 2)
    if fault:
        fault()
    main(arguments)


def assert_same_run(folder, reference):
    """The last weights, the chosen weights' result and every logged loss, bit for bit."""
    assert_same_weights(folder, reference)
    assert read_json(folder / "results.json") == read_json(reference / "results.json")
    losses = [[(row["phase"], row["step"], row["loss"]) for row in metrics(f)] for f in (folder, reference)]
    assert losses[0] == losses[1]
    assert not list(folder.glob(".*.partial"))
