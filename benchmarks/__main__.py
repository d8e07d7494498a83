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


def timing(module: str, suites: str = "", seconds: float = math.inf) -> Job:
    name = "-".join([module, *suites.split()])
    return Job(name, f"benchmarks.{module} {suites} --json {{rows}}", seconds)


# The figures that matter most come first.
STEPS = [
    [timing("training", "msml compiled pretraining testing", 150)],
    [timing("kernels", "head geometry", 70)],
    [timing("metasgd", "", 60)],
]
# The checks are not timed, so they run side by side. The last two fill the compilers' caches for the timings.
CHECKS = [
    Job("kernel-tests", "pytest -q -n 4 tests/kernels -k not(compile)", 190),
    Job("step-tests", "pytest -q -n 4 tests/training/test_compiled.py"),
    Job("doctor", "dist_msml.doctor"),
    Job("every-method", "benchmarks.every_method *[!2]"),
    Job("every-method-zero-2", "benchmarks.every_method *2"),
    Job("compile-steps", "benchmarks.training compiled"),
    Job("compile-heads", "benchmarks.kernels head"),
]
EXTRAS = [
    [timing("training", "data")],
    [timing("commands", "startup usage photos")],
    [timing("kernels", "evaluate sizes")],
    [timing("streaming")],
    [timing("heads")],
    [timing("ranks")],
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
    for jobs in [CHECKS, *STEPS] if options.gpu_check else STEPS + EXTRAS:
        limit = min(jobs[0].seconds, deadline - time.monotonic()) if options.gpu_check else math.inf
        outcomes |= run_together(jobs, options.out, limit)
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), f"Logs: {options.out}", sep="\n")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
