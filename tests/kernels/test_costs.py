"""What can be shown of a GPU's costs without one: launches, waits, memory and registers."""

import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from msml_kernels import adapt_head, backends, polar, stiefel_project
from msml_kernels.selfcheck import random_tasks
from tests.kernels.compare import cast


class Watch(TorchDispatchMode):
    """Records PyTorch's operations, the devices of their results, and the most memory these held at once."""

    def __init__(self):
        super().__init__()
        self.operations, self.devices, self.peak, self.alive = [], set(), 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.operations.append(str(operation))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.devices.add(tensor.device.type)
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.fixture
def launches(monkeypatch):
    """Lets the Triton backend take `meta` tensors, and lists the kernels that it launches."""
    launched = []
    if backends.device_obstacle(torch.device("meta")) == "Triton is not installed":
        return launched
    from msml_kernels import span_triton, stiefel_triton

    monkeypatch.setattr(backends, "device_obstacle", lambda device: None)
    for module, names in (
        (span_triton, "head_forward head_reverse"),
        (stiefel_triton, "project_forward project_backward"),
    ):
        for name in names.split():
            monkeypatch.setattr(
                getattr(module, name), "run", lambda *_, name=name, **__: launched.append(name)
            )
    return launched


def watch_step(backend, tasks, steps, *, train=True, **options):
    inputs = cast(random_tasks(tasks, 5, 5, steps=steps), device="meta") | {"prior_weight": 0.9}
    weight = inputs["weight"].requires_grad_()
    with Watch() as watch, torch.set_grad_enabled(train):
        logits = adapt_head(
            **inputs | {"weight": polar(weight)}, stages=[1, steps], backend=backend, **options
        )
        if train:
            stiefel_project(weight, weight, backend=backend).sum().add(logits.sum()).backward()
    return watch


def test_nothing_waits_for_the_device_or_leaves_it(backend, launches):
    """Reading a value from the `meta` device raises. The operations named here wait on a GPU all the same."""
    for options in [{}, {"second_order": False}] + [{"retract": True}] * (backend == "torch"):
        watch = watch_step(backend, 2, 2, **options)
        assert watch.devices == {"meta"}
        assert not [
            name for name in watch.operations if any(w in name for w in ("eigh", "svd", "check_errors"))
        ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_nothing_waits_for_a_real_gpu(backend):
    inputs = cast(random_tasks(2, 5, 5, steps=3), device="cuda")
    weight = inputs.pop("weight").requires_grad_()
    try:
        for mode in "default", "error":  # the first pass compiles
            torch.cuda.set_sync_debug_mode(mode)
            adapt_head(**inputs, weight=polar(weight), stages=[3], backend=backend).sum().backward()
            stiefel_project(weight, weight.grad, backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_launches_do_not_grow_with_tasks_or_steps(launches):
    pytest.importorskip("triton")
    counts = []
    for tasks, steps in (2, 3), (64, 100):
        watch_step("triton", tasks, steps)  # fills the caches
        launches.clear()
        counts.append(len(watch_step("triton", tasks, steps).operations))
        assert sorted(launches) == ["head_forward", "head_reverse", "project_backward", "project_forward"]
    assert counts[0] == counts[1]


def test_memory_without_gradients_is_flat_in_steps(backend, launches):
    def peak(steps, train):
        inputs = cast(
            random_tasks(64, 5, 5, features=32, steps=steps), device="meta" if launches_only else "cpu"
        )
        inputs["weight"].requires_grad_()
        with Watch() as watch, torch.set_grad_enabled(train):
            adapt_head(**inputs, stages=[steps], backend=backend)
        return watch.peak

    launches_only = backend == "triton"
    assert peak(40, train=False) < 1.01 * peak(4, train=False)
    assert peak(40, train=True) > 3 * peak(4, train=True)  # so the measure does see a history


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_without_spills_or_tf32(capability):
    pytest.importorskip("triton")
    sizes = ["5x1", "5x2", "5x5", "5x4", "20x5", "21x5"]  # in pairs that are padded alike
    command = [sys.executable, "-m", "benchmarks.registers", *sizes, f"--capability={capability}", "--json"]
    environment, root = os.environ | {"TRITON_INTERPRET": "0"}, Path(__file__).parents[2]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reports = json.loads(done.stdout)
    assert len({report["kernel"] for report in reports}) == 6
    assert [report for report in reports if report["spilled"] or report["tensor cores"]] == []
    assert max(report["shared"] for report in reports) <= 48 * 1024
    loads = {r["size"]: r["global loads"] for r in reports if r["kernel"] == "head_forward"}
    assert list(loads) == sizes[::2]
    assert loads["5x1"] == loads["5x5"] == 2  # the step size, and whether a stage ends
