"""The loop that learns from the queries: every backend against the float64 reference."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from msml_kernels import adapt_head
from msml_kernels.selfcheck import random_query_terms, random_tasks, relative_error, value_and_gradients

STEPS = 3
head = partial(adapt_head, stages=(1, STEPS))


def tasks(ways=5, support=5, queries=7, count=2):
    inputs = random_tasks(count, ways, support, queries=queries, features=24, steps=STEPS)
    inputs["support"] *= torch.linspace(0.5, 1.5, support)[:, None]
    return inputs | random_query_terms(STEPS)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("geometry", ["stiefel", "euclidean"])
@pytest.mark.parametrize("size", [(5, 5, 75), (3, 7, 1), (2, 2, 12), (16, 19, 30)])
def test_values_and_gradients_equal_the_references(backend, geometry, size, device):
    inputs, run = tasks(*size), partial(head, geometry=geometry)
    exact = value_and_gradients(partial(run, backend="reference"), inputs, "cpu", torch.float64)
    found = value_and_gradients(partial(run, backend=backend), inputs, device)
    assert all(value.abs().sum() > 0 for value in exact.values())
    assert max(relative_error(found[name], exact[name]) for name in exact) < 1e-4


def test_the_fast_form_is_exact_in_float64():
    exact, found = (
        value_and_gradients(partial(head, backend=backend), tasks(), "cpu", torch.float64)
        for backend in ("reference", "torch")
    )
    torch.testing.assert_close(found, exact, rtol=1e-9, atol=1e-10)


def test_with_no_weight_on_the_queries_a_step_is_the_ordinary_one():
    inputs = tasks() | {"bias": torch.zeros(5), "step_sizes": torch.full((STEPS,), 0.01)}
    plain = {name: value for name, value in inputs.items() if not name.endswith("terms")}
    probes = F.pad(torch.eye(24), (0, 0, 0, 1)).expand(2, -1, -1)
    affine = adapt_head(**plain | {"query": probes}, stages=[1])[0]
    weight = F.normalize(affine[:, :24] - affine[:, 24:], dim=1)
    terms = torch.tensor([0.0, 1, 1, 0, 0, 0, 0]).expand(STEPS, -1)
    found = adapt_head(**plain, query_terms=terms, stages=[1])[0]
    torch.testing.assert_close(found, F.normalize(inputs["query"], dim=2) @ weight)


def test_the_order_of_the_queries_does_not_matter_and_the_others_do():
    inputs = tasks()
    logits, query = head(**inputs), inputs["query"]
    torch.testing.assert_close(head(**inputs | {"query": query.flip(1)}), logits.flip(2))
    assert not torch.allclose(head(**inputs | {"query": query[:, :3]}), logits[:, :, :3], atol=1e-2)


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
def test_no_queries_and_blank_images_are_taken(backend, device):
    inputs = {name: value.to(device) for name, value in tasks().items()}
    assert head(**inputs | {"query": inputs["query"][:, :0]}, backend=backend).shape == (2, 2, 0, 5)
    inputs["support"][:, 0], inputs["query"][:, 0] = 0, 0
    assert head(**inputs, backend=backend).isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query_terms": torch.zeros(STEPS, 6)}, r"query_terms must be a tensor of shape \[3, 7\]"),
        ({"query_terms": None}, "query_terms must be"),
        ({"neighbour_terms": torch.zeros(3)}, "neighbour_terms must be"),
        ({"retract": True}, "need retract=False"),
        ({"second_order": False}, "second_order=True"),
        (
            {"query": torch.ones(2, 250, 24), "backend": "triton"},
            "256 ways and images together, not 5 and 260",
        ),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        head(**tasks() | change)
