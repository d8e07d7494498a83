"""Bad arguments, the choice of backend, and the self-check."""

import math
import subprocess
import sys

import pytest
import torch

from msml_kernels import adapt_head, backends, head_backend, polar, selfcheck, span_torch, stiefel_project
from tests.kernels.compare import cast


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"support": torch.zeros(4, 8)}, r"support must have shape .* not \[4, 8\]"),
        ({"support": torch.zeros(2, 0, 8)}, "support must have shape"),
        ({"support": torch.zeros(2, 4, 8, dtype=torch.uint8)}, "support must hold floating-point"),
        ({"labels": torch.zeros(2, 5, dtype=torch.long)}, r"labels must have shape \[2, 4\]"),
        ({"labels": torch.zeros(2, 4)}, "labels must hold integers"),
        ({"labels": torch.full((2, 4), 3)}, r"labels must lie in 0\.\.2"),
        ({"labels": torch.full((2, 4), -1)}, r"labels must lie in 0\.\.2"),
        ({"query": torch.zeros(2, 7, 9)}, r"query must have shape \[2, q, 8\]"),
        ({"query": torch.zeros(2, 7, 8, device="meta")}, "query is on meta, but support is on cpu"),
        ({"weight": torch.zeros(3, 8)}, r"weight must have shape \[8, n\] or \[2, 8, n\]"),
        ({"bias": torch.zeros(4)}, r"bias must have shape \[3\] or \[2, 3\]"),
        ({"step_sizes": 0.1}, "step_sizes must be a tensor, not float"),
        ({"step_sizes": torch.tensor(0.1)}, "step_sizes must have shape"),
        ({"prior_weight": torch.ones(3)}, "prior_weight must be a number or a 0-d tensor"),
        ({"geometry": "Stiefel"}, "geometry must be stiefel or euclidean"),
        ({"backend": "cuda"}, "backend must be one of auto, reference, torch, triton"),
        ({"backend": "triton", "retract": True}, "no retraction"),
        ({"backend": "triton", "bias": torch.zeros(3, dtype=torch.float64)}, "float64"),
        *(
            ({"stages": stages}, r"stages must be ascending step counts in 1\.\.5")
            for stages in ([], [0], [6], [3, 2], [2, 2], [2.5], 5)
        ),
    ],
)
def test_adapt_head_names_a_bad_argument(change, message):
    with pytest.raises(ValueError, match=message):
        adapt_head(**selfcheck.random_tasks(2, 3, 4, features=8, steps=5) | {"stages": [5]} | change)


@pytest.mark.parametrize("shapes", [((5,), (5,)), ((5, 2), (2, 5)), ((2, 5, 2), (3, 5, 2)), ((5, 2), (2,))])
def test_stiefel_project_names_bad_shapes(shapes):
    with pytest.raises(ValueError, match=r"must both be \[\.\.\., d, n\]"):
        stiefel_project(*map(torch.zeros, shapes))


def test_integer_matrices_are_refused():
    integers = torch.eye(3, dtype=torch.long)
    with pytest.raises(ValueError, match="floating-point"):
        stiefel_project(integers, integers)
    with pytest.raises(ValueError, match="floating-point"):
        polar(integers)


def test_a_number_serves_as_the_prior_weight(device):
    inputs = cast(selfcheck.random_tasks(2, 3, 4, steps=2), device=device)
    assert torch.equal(
        adapt_head(**inputs, stages=[2]), adapt_head(**inputs | {"prior_weight": 0.999}, stages=[2])
    )


def test_auto_takes_triton_only_on_a_gpu_and_only_where_it_fits(monkeypatch):
    monkeypatch.setattr(backends, "device_obstacle", lambda device: None)
    assert head_backend("cpu", ways=5, support=5) == "torch"
    assert head_backend("cuda", ways=20, support=100) == "triton"
    assert head_backend("cuda", ways=5, support=5, backend="reference") == "reference"
    for change, reason in (
        ({"ways": 33}, "32 ways"),
        ({"support": 257}, "256 support"),
        ({"retract": True}, "retract"),
    ):
        task = {"ways": 5, "support": 5} | change
        assert head_backend("cuda", **task) == "torch"
        with pytest.raises(ValueError, match=reason):
            head_backend("cuda", **task, backend="triton")


def test_triton_refuses_a_cpu_outside_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(backends, "device_obstacle", backends.device_obstacle.__wrapped__)
    with pytest.raises(ValueError, match="needs a GPU"):
        head_backend("cpu", ways=5, support=5, backend="triton")


def test_the_package_needs_neither_triton_nor_the_trainer():
    script = """import sys
sys.modules["triton"] = sys.modules["dist_msml"] = None
from msml_kernels import adapt_head, head_backend, selfcheck
print(*adapt_head(**selfcheck.random_tasks(2, 3, 4, steps=2), stages=[2]).shape)
head_backend("cpu", ways=5, support=5, backend="triton")"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "1 2 7 3", done.stderr
    assert "ValueError: the triton backend cannot run: Triton is not installed" in done.stderr


def test_the_self_check_passes_with_triton(device):
    pytest.importorskip("triton")
    results = selfcheck.check(device)
    assert [result for result in results if not result.passed] == []
    covered = {name for name, backend, _, _ in results if backend == "triton"}
    assert covered >= {f"adapt_head {n}-way {k}-shot" for n in (5, 20) for k in (1, 5)} | {
        "stiefel_project 5-way"
    }


def test_the_self_check_catches_a_wrong_gradient_and_a_crash(monkeypatch):
    reverse = span_torch._reverse
    monkeypatch.setattr(backends, "device_obstacle", lambda device: "not wanted here")
    monkeypatch.setattr(span_torch, "_reverse", lambda d_states, *rest: reverse(1.001 * d_states, *rest))
    monkeypatch.setattr(selfcheck, "polar", lambda matrix: polar(matrix) if matrix.ndim == 2 else 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        results = selfcheck.check("cpu")
    passed = {result.name.rpartition(" ")[0] for result in results if result.passed}
    assert passed == {"stiefel_project", "adapt_head with queries"}  # neither takes that reverse pass
    assert results[-1] == ("polar", "torch", math.inf, False)
