import os
import signal
import subprocess
import sys
import time

import pytest

from dist_msml.core import workers
from dist_msml.core.errors import UserError

SCRIPT = """
import signal, sys, threading, time
import numpy as np
from dist_msml.core import workers
from dist_msml.data.dataset import open_dataset
from dist_msml.data.writer import write_arrays

workers.usable_cores, workers.WORTH_SECONDS = lambda: 2, 0
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
images = np.random.default_rng(0).integers(256, size=(6, 8, 8), dtype=np.uint8)
write_arrays("set", {"train": {"a": images}})

def job(number):
    time.sleep(0.05)
    open_dataset("set").decoded("train", size=4 + number % 4, channels=1).read([0])
    return "torch" in sys.modules

for has_torch in workers.parallel_map(job, range(10_000)):
    print(has_torch, flush=True)
"""


def test_workers_of_an_unguarded_script_outlive_stop_signals_but_not_their_parent(tmp_path, pytestconfig):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "-W", "error:This process", "script.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)},
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as script:
        try:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                assert [script.stdout.readline() for _ in range(4)] == [b"False\n"] * 4
                os.killpg(script.pid, number)
            assert [script.stdout.readline() for _ in range(8)] == [b"False\n"] * 8
        finally:
            script.kill()
        script.communicate(timeout=60)  # The pipe ends when the last worker does.


def test_only_long_work_starts_processes(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 2)
    assert set(workers.parallel_map(lambda _: os.getpid(), range(100))) == {os.getpid()}
    monkeypatch.setattr(workers, "WORTH_SECONDS", 0.05)
    results = list(workers.parallel_map(lambda job: time.sleep(0.01) or (job, os.getpid()), range(20)))
    assert [job for job, _ in results] == list(range(20))
    assert results[0][1] == os.getpid() != results[-1][1]


def test_a_killed_worker_is_reported(two_workers):
    with pytest.raises(UserError, match="killed"):
        list(workers.parallel_map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(2)))
