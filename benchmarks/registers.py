"""Compiles every kernel for a GPU that need not be there, and counts its registers and instructions.

    python -m benchmarks.registers [WAYSxSHOTS ...] [--capability 90] [--json]

The real launchers run against a stand-in driver, so the kernels get the arguments, specialisation and options
that they would get on that GPU. This needs a process without TRITON_INTERPRET.
"""

import argparse
import functools
import json
import re
import subprocess
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from msml_kernels import adapt_head, backends, queries_triton, span_triton, stiefel_project, stiefel_triton
from msml_kernels.selfcheck import random_query_terms, random_tasks, value_and_gradients

KERNELS = (
    queries_triton.queries_forward,
    queries_triton.queries_reverse,
    span_triton.head_forward,
    span_triton.head_reverse,
    stiefel_triton.project_forward,
    stiefel_triton.project_backward,
)
IN_THE_LOOP = {"global loads": "LDG", "global stores": "STG", "shared loads": "LDS", "barriers": "BAR"}
Report = dict[str, Any]


def longest_loop(code: str) -> list[str]:
    """The instructions that the longest backward branch spans. Those of an inner loop stand there once."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code)]
    branches = [(int(to[1], 16), at) for at, text in lines if (to := re.search(r"BRA.* 0x(\w+)", text))]
    start, end = max(branches, key=lambda ends: ends[1] - ends[0])
    return [text for at, text in lines if start <= at <= end]


def resources(kernel: Any) -> Report:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        code = subprocess.check_output(dump, text=True)
    loop = longest_loop(code)
    return {
        "registers": int(re.findall(r"REG:(\d+)", code)[0]),
        "spilled": int(re.findall(r"STACK:(\d+)", code)[0]),
        "shared": kernel.metadata.shared,
        "tensor cores": "mma." in kernel.asm["ptx"] or "mma_async" in kernel.asm["ptx"],
        "instructions": len(loop),
        **{
            name: sum(bool(re.search(rf"\b{op}\b", text)) for text in loop)
            for name, op in IN_THE_LOOP.items()
        },
    }


def call_kernels(ways: int, shots: int) -> None:
    head: Callable[..., Any] = functools.partial(adapt_head, stages=(21, 51, 100), backend="triton")
    project = functools.partial(stiefel_project, backend="triton")
    inputs = random_tasks(1, ways, ways * shots)
    value_and_gradients(head, inputs, "cpu")
    pair = {"weight": inputs["weight"], "grad": inputs["weight"]}
    value_and_gradients(project, pair, "cpu")
    if ways <= 10:
        tasks = random_tasks(1, ways, ways * shots, queries=15 * ways)
        value_and_gradients(head, tasks | random_query_terms(100), "cpu")
    if (ways, shots) == (5, 1):  # the other branches: no history, Euclidean, first order, strides, bf16
        head(**inputs)
        value_and_gradients(functools.partial(head, stages=[1], geometry="euclidean"), inputs, "cpu")
        value_and_gradients(functools.partial(head, second_order=False), inputs, "cpu")
        value_and_gradients(project, pair | {"grad": inputs["support"].mT}, "cpu", torch.bfloat16)


def compile_kernels(capability: int, sizes: list[str]) -> list[Report]:
    """A report for each binary, under the first size that needed it."""
    found: dict[str, Report] = {}

    def compile_only(run: Callable[..., Any], *arguments: Any, warmup: bool, **settings: Any) -> None:
        kernel = run(*arguments, warmup=True, **settings)
        if kernel.hash not in found:
            found[kernel.hash] = {"kernel": kernel.name, "size": size, **resources(kernel)}

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    backends.device_obstacle = lambda device: None  # type: ignore[assignment]
    for kernel in KERNELS:
        kernel.run = functools.partial(compile_only, kernel.run)
    for size in sizes:
        call_kernels(*map(int, size.split("x")))
    return list(found.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=["5x1", "5x5", "10x5", "20x5"], metavar="WAYSxSHOTS")
    parser.add_argument("--capability", type=int, default=90)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    reports = compile_kernels(options.capability, options.sizes)
    if options.json:
        print(json.dumps(reports))
        return
    for row in reports[0], ["---"] * len(reports[0]), *(report.values() for report in reports):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
