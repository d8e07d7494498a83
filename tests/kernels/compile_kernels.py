"""Compiles every kernel for a GPU that need not be there, and prints its resources as JSON lines.

    python tests/kernels/compile_kernels.py CAPABILITY WAYSxSHOTS...

The real launchers run against a stand-in driver, so the kernels get the arguments, specialisation and options
that they would get on that GPU. This needs a process without TRITON_INTERPRET.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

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


def compile_only(run, *arguments, warmup, **settings):
    kernel = run(*arguments, warmup=True, **settings)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    report = {
        "kernel": kernel.name,
        "ways": settings["N"],
        "support": settings.get("S"),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma." in kernel.asm["ptx"] or "mma_async" in kernel.asm["ptx"],
    }
    print(json.dumps(report), flush=True)


def main(capability, *sizes):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    backends.device_obstacle = lambda device: None
    for kernel in KERNELS:
        kernel.run = functools.partial(compile_only, kernel.run)
    head = functools.partial(adapt_head, stages=(21, 51, 100), backend="triton")
    project = functools.partial(stiefel_project, backend="triton")
    for size in sizes:
        ways, shots = map(int, size.split("x"))
        inputs = random_tasks(1, ways, ways * shots)
        value_and_gradients(head, inputs, "cpu")
        pair = {"weight": inputs["weight"], "grad": inputs["weight"]}
        value_and_gradients(project, pair, "cpu")
        if size in ("5x5", "10x5"):
            tasks = random_tasks(1, ways, ways * shots, queries=15 * ways)
            value_and_gradients(head, tasks | random_query_terms(100), "cpu")
        if size == "5x1":  # the other branches: no history, one step, Euclidean, first order, strides, bf16
            head(**inputs)
            value_and_gradients(functools.partial(head, stages=[1], geometry="euclidean"), inputs, "cpu")
            value_and_gradients(functools.partial(head, second_order=False), inputs, "cpu")
            value_and_gradients(project, pair | {"grad": inputs["support"].mT}, "cpu", torch.bfloat16)


if __name__ == "__main__":
    main(*sys.argv[1:])
