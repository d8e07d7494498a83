"""The fast backends against the float64 reference."""

import pytest
import torch

from msml_kernels import adapt_head, backends, polar, span
from msml_kernels.selfcheck import random_tasks, relative_error
from tests.kernels.compare import assert_matches_reference, cast


def small(tasks=2, ways=3, support=7, features=19, steps=3):
    return random_tasks(tasks, ways, support, features=features, steps=steps)


@pytest.mark.parametrize(
    ("tasks", "ways", "support", "queries", "features"),
    [
        (1, 2, 1, 1, 3),
        (3, 3, 13, 2, 37),  # exactly one tile
        (2, 7, 10, 9, 33),  # one column more
        (1, 16, 16, 40, 65),
        (1, 10, 54, 4, 21),  # the most that a program holds in registers
        (1, 10, 55, 4, 21),
        (1, 17, 33, 100, 129),
        (1, 32, 32, 3, 70),
        (1, 3, 70, 5, 9),  # more images than features
        (2, 6, 4, 5, 4),  # more ways than features, and than images
    ],
)
def test_awkward_sizes(backend, device, tasks, ways, support, queries, features):
    inputs = random_tasks(tasks, ways, support, queries=queries, features=features, steps=3)
    assert_matches_reference(adapt_head, inputs, backend, device, stages=[1, 3])


def test_the_published_hundred_steps(backend, device):
    assert_matches_reference(adapt_head, random_tasks(1, 5, 5), backend, device, stages=[21, 51, 100])


@pytest.mark.parametrize(("ways", "shots"), [(5, 1), (5, 5), (20, 1), (20, 5)])
def test_a_hundred_steps_at_the_published_sizes(backend, device, ways, shots):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("too slow in the interpreter, where the self-check runs these sizes for a few steps")
    inputs = random_tasks(16 if ways == 5 else 2, ways, ways * shots)
    assert_matches_reference(adapt_head, inputs, backend, device, stages=[21, 51, 100])


@pytest.mark.parametrize("geometry", ["stiefel", "euclidean"])
@pytest.mark.parametrize("second_order", [True, False])
def test_geometry_and_order(backend, device, geometry, second_order):
    inputs = small(steps=4) | {"prior_weight": torch.tensor(0.8)}
    options = {"stages": [2, 3, 4], "geometry": geometry, "second_order": second_order}
    assert_matches_reference(adapt_head, inputs, backend, device, **options)


@pytest.mark.parametrize("geometry", ["stiefel", "euclidean"])
@pytest.mark.parametrize("second_order", [True, False])
@pytest.mark.parametrize("retract", [False, True])
@pytest.mark.parametrize("in_span", [True, False])
@pytest.mark.parametrize("tasks", [2, 16], ids=["tasks first", "tasks last"])
def test_every_path_of_the_torch_backend_in_float64(device, tasks, in_span, retract, second_order, geometry):
    support, features = (4, 19) if in_span else (17, 5)
    assert span.is_cheaper(support, features, 3, 4) == in_span
    inputs = cast(small(tasks, 3, support, features, steps=4), torch.float64)
    options = {"stages": [1, 4], "geometry": geometry, "second_order": second_order, "retract": retract}
    tolerance = 1e-8 if retract and device.type == "cuda" else 1e-11  # the quadrature's own error
    found = assert_matches_reference(adapt_head, inputs, "torch", device, tolerance, **options)
    assert found["value"].dtype == torch.float64


def test_a_hundred_retractions_in_float32(device):
    assert_matches_reference(adapt_head, random_tasks(2, 5, 25), "torch", device, stages=[100], retract=True)


def test_a_start_from_class_means_for_each_task(backend, device):
    inputs = small(support=3)
    inputs |= {"weight": polar(inputs["support"].mT), "bias": torch.randn(2, 3)}  # a singular Gram matrix
    assert_matches_reference(adapt_head, inputs, backend, device, stages=[3])


def test_unbalanced_labels_and_a_class_without_images(backend, device):
    labels = torch.tensor([[2, 2, 2, 2, 0, 2, 2], [1, 0, 1, 1, 2, 0, 1]], dtype=torch.int32)
    assert_matches_reference(adapt_head, small() | {"labels": labels}, backend, device, stages=[3])


@pytest.mark.parametrize("last", [1, 2])
def test_steps_after_the_last_stage_get_no_gradient(backend, device, last):
    found = assert_matches_reference(adapt_head, small(), backend, device, stages=[last])
    assert found["step_sizes"][:last].all() and not found["step_sizes"][last:].any()


def test_non_contiguous_inputs_and_gradient(backend, device):
    def strided(prior_weight, **arguments):
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                arguments[name] = torch.stack([value, value], -1)[..., 1]
                assert not arguments[name].is_contiguous()
        return adapt_head(**arguments, prior_weight=prior_weight).transpose(0, 3)

    assert_matches_reference(strided, small(), backend, device, stages=[1, 3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_inputs_are_computed_in_float32(backend, device, dtype):
    inputs = cast(small(), dtype)
    found = assert_matches_reference(adapt_head, inputs, backend, device, torch.finfo(dtype).eps, stages=[3])
    exact = adapt_head(**cast(inputs, torch.float64), stages=[3], backend="reference")
    assert found["value"].dtype == torch.float32 and found["support"].dtype == dtype
    assert relative_error(found["value"], exact) < 1e-5


def test_autocast_changes_nothing(backend, device):
    def under_autocast(**arguments):
        with torch.autocast(device.type, torch.bfloat16):
            return adapt_head(**arguments)

    assert_matches_reference(under_autocast, small(), backend, device, 1e-5, stages=[3])


def test_tf32_changes_nothing(backend, device, monkeypatch):
    precision, exact_dtype = torch.backends.cuda.matmul.fp32_precision, backends.exact_dtype
    monkeypatch.setattr(backends, "exact_dtype", lambda dtype, _: exact_dtype(dtype, torch.device("cuda")))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert backends.exact_dtype(torch.float32, device) == torch.float64
        found = assert_matches_reference(adapt_head, small(features=640), backend, device, 2e-5, stages=[3])
    finally:
        torch.backends.cuda.matmul.fp32_precision = precision
    assert found["value"].dtype == torch.float32


def test_without_gradients_the_logits_are_the_same(backend, device):
    inputs = cast(small(steps=5), device=device)
    inputs["weight"].requires_grad_()
    with torch.inference_mode():
        evaluated = adapt_head(**inputs, stages=[2, 5], backend=backend)
    trained = adapt_head(**inputs, stages=[2, 5], backend=backend)
    torch.testing.assert_close(evaluated, trained.detach())
    first, again = (torch.autograd.grad(trained.sum(), inputs["weight"], retain_graph=True) for _ in range(2))
    assert torch.equal(*first, *again)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_task_is_untouched_by_the_others(backend, device):
    inputs = cast(small(tasks=16 if backend == "torch" else 2), device=device)
    inputs["support"][1] = torch.nan
    together = adapt_head(**inputs, stages=[3], backend=backend)
    first = {name: inputs[name][:1] for name in ("support", "labels", "query")}
    torch.testing.assert_close(together[:, :1], adapt_head(**inputs | first, stages=[3], backend=backend))
    assert together[:, 1].isnan().all()


def test_no_tasks_and_no_queries(backend, device):
    inputs = cast(small(tasks=0), device=device)
    logits = adapt_head(**inputs | {"bias": inputs["bias"].requires_grad_()}, stages=[3], backend=backend)
    assert logits.shape == (1, 0, 7, 3) and not torch.autograd.grad(logits.sum(), inputs["bias"])[0].any()
    inputs = cast(random_tasks(1, 3, 3, queries=0, steps=1), device=device)
    assert adapt_head(**inputs, stages=[1], backend=backend).shape == (1, 1, 0, 3)
