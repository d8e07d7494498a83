"""Runs every benchmark, carries on past a failure, and writes the logs and rows into one folder.

python -m benchmarks [--out DIR]              every suite that needs no data set
python -m benchmarks --gpu-check [--out DIR]  GPU tests, a short training of each method on each engine,
                                              and the main timings, cut off before eight minutes
"""

import argparse
import math
import os
import shlex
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
    #: What stands for the arguments in a rehearsal.
    rehearsed: str = ""


def timing(module: str, suites: str = "", seconds: float = math.inf) -> Job:
    name = "-".join([module, *suites.split()])
    return Job(name, f"benchmarks.{module} {suites} --json {{rows}}", seconds)


# The figures that matter most come first.
STEPS = [
    [timing("training", "msml compiled pretraining testing published", 150)],
    [timing("kernels", "head geometry", 70)],
    [timing("metasgd", "", 60)],
]
# The checks are not timed, so they run side by side. The last two fill the compilers' caches for the timings.
CHECKS = [
    Job(
        "kernel-tests",
        "pytest -q -n 4 tests/kernels -k not(compile)",
        190,
        "pytest -q tests/kernels/test_costs.py -k real_gpu",
    ),
    Job(
        "step-tests",
        "pytest -q -n 4 tests/training/test_compiled.py",
        rehearsed="pytest -q tests/training/test_compiled.py -k 'replayed and muon'",
    ),
    Job("doctor", "dist_msml.doctor"),
    Job("every-method", "benchmarks.every_method *[!2]", rehearsed="benchmarks.every_method protonet"),
    Job(
        "every-method-second-half",
        "benchmarks.every_method *2",
        rehearsed="benchmarks.every_method micro-batches",
    ),
    Job("compile-steps", "benchmarks.training compiled"),
    Job("compile-heads", "benchmarks.kernels head"),
]
EXTRAS = [
    [timing("training", "data")],
    [timing("commands", "startup usage photos")],
    [timing("kernels", "evaluate sizes")],
    *([timing(module)] for module in ("layers", "streaming", "heads", "ranks")),
    [Job(module, f"benchmarks.{module}") for module in ("counts", "communication", "arithmetic")]
    + [Job("registers", "benchmarks.registers", rehearsed="benchmarks.registers 20x1")],
    [Job("sharding", "benchmarks.sharding")],
]


def run_together(jobs: list[Job], options: argparse.Namespace, limit: float) -> dict[str, str]:
    out, started, processes, outcomes = options.out, time.monotonic(), [], {}
    for job in jobs:
        arguments = shlex.split((options.rehearse and job.rehearsed) or job.arguments)
        words = [*options.launcher, *(word.format(rows=out / "rows.jsonl") for word in arguments)]
        with (out / f"{job.name}.md").open("w") as tables, (out / f"{job.name}.log").open("w") as log:
            processes.append(subprocess.Popen(words, stdout=tables, stderr=log, process_group=0))
    try:
        for job, process in zip(jobs, processes, strict=True):
            try:
                code = process.wait(None if limit == math.inf else max(0, started + limit - time.monotonic()))
                outcome = "FAILED" if code else "passed"
            except subprocess.TimeoutExpired:
                code, outcome = 1, "OUT OF TIME"
            outcomes[job.name] = f"{outcome} after {time.monotonic() - started:.0f} s"
            print((out / f"{job.name}.md").read_text()[-4000:], flush=True)
            if code:
                print((out / f"{job.name}.log").read_text()[-2000:], flush=True)
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--gpu-check", action="store_true")
    add(
        "--rehearse",
        action="store_true",
        help="run every suite on so little work that its times mean nothing",
    )
    add("--launcher", type=shlex.split, default=[sys.executable, "-m"], help="what runs a module: python -m")
    add("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.rehearse:
        os.environ["BENCHMARK_REHEARSAL"] = "1"
    deadline, hurried = time.monotonic() + GPU_CHECK_SECONDS, options.gpu_check and not options.rehearse
    outcomes: dict[str, str] = {}
    for jobs in [CHECKS, *STEPS] if options.gpu_check else STEPS + EXTRAS:
        limit = min(jobs[0].seconds, deadline - time.monotonic()) if hurried else math.inf
        outcomes |= run_together(jobs, options, limit)
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), f"Logs: {options.out}", sep="\n")
    sys.exit(not all(outcome.startswith("passed") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
