"""Runs every benchmark, carries on past a failure, and writes the logs and rows into one folder.

python -m benchmarks [--out DIR]              the whole table
python -m benchmarks --gpu-check [--out DIR]  GPU tests, a short training of each method on each engine,
                                              and the table's GPU column, cut off before eight minutes
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

GPU_CHECK_SECONDS = 470


class Job(NamedTuple):
    name: str
    arguments: str
    seconds: float = math.inf


def timing(module: str, suite: str, seconds: float = math.inf) -> Job:
    return Job(f"{module}-{suite}".strip("-"), f"benchmarks.{module} {suite} --json {{rows}}", seconds)


TABLE = [
    [timing("training", "msml", 90)],
    [timing("kernels", "head", 70)],
    [timing("kernels", "geometry", 25)],
    [timing("metasgd", "", 60)],
    [timing("training", "pretraining", 35)],
    [timing("training", "testing", 50)],
    [timing("training", "data", 30)],
    [timing("commands", "startup", 70)],
]
# The checks are not timed, so they run side by side.
CHECKS = [
    Job("kernel-tests", "pytest -q tests/kernels -k not(compile)", 110),
    Job("method-tests", "pytest -q tests/methods tests/training/test_commands.py -k not(wheel)", 110),
    Job("doctor", "dist_msml.doctor", 110),
    Job("every-method", "benchmarks.every_method", 110),
]
GPU_EXTRAS = [
    [timing("training", "compiled")],
    [Job("metasgd-compiled", "benchmarks.metasgd --compiled --json {rows}")],
]
EXTRAS = [
    [timing("kernels", "evaluate sizes")],
    [timing("commands", "usage")],
    [timing("streaming", "")],
    [timing("heads", "")],
    [timing("ranks", "")],
    [Job("communication", "benchmarks.communication")],
    [Job("arithmetic", "benchmarks.arithmetic")],
    [Job("sharding", "benchmarks.sharding")],
]


def run_together(jobs: list[Job], out: Path, limit: float) -> dict[str, str]:
    started, processes, outcomes = time.monotonic(), [], {}
    for job in jobs:
        words = [word.format(rows=out / "rows.jsonl") for word in job.arguments.split()]
        with (out / f"{job.name}.md").open("w") as tables, (out / f"{job.name}.log").open("w") as log:
            processes.append(
                subprocess.Popen([sys.executable, "-m", *words], stdout=tables, stderr=log, process_group=0)
            )
    try:
        for job, process in zip(jobs, processes, strict=True):
            try:
                code = process.wait(None if limit == math.inf else max(0, started + limit - time.monotonic()))
                outcomes[job.name] = "FAILED" if code else "passed"
            except subprocess.TimeoutExpired:
                outcomes[job.name] = "OUT OF TIME"
            print((out / f"{job.name}.md").read_text()[-4000:], flush=True)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu-check", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + GPU_CHECK_SECONDS
    outcomes: dict[str, str] = {}
    for jobs in [CHECKS, *TABLE, *GPU_EXTRAS] if options.gpu_check else TABLE + EXTRAS:
        limit = min(jobs[0].seconds, deadline - time.monotonic()) if options.gpu_check else math.inf
        outcomes |= run_together(jobs, options.out, limit)
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), f"Logs: {options.out}", sep="\n")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
