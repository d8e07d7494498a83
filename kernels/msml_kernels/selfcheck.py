"""Checks every kernel against its float64 reference, on the hardware at hand."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from msml_kernels import adapt_head, backends, polar, stiefel_project

TOLERANCE = 1e-4
Inputs = dict[str, Tensor]


class Result(NamedTuple):
    name: str
    backend: str
    error: float  # the worst relative error among the value and its gradients
    passed: bool


def check(device: torch.device | str) -> list[Result]:
    """Run each operation, forward and backward, in each fast backend that the device has.

    A kernel that raises fails with an infinite error, and a warning gives the cause.
    """
    device = torch.device(device)
    available = ["torch"] if backends.device_obstacle(device) else ["torch", "triton"]
    # Triton's interpreter takes about as long for one step of one task as a GPU for all.
    tasks, steps = (2, 3) if "triton" in available and backends.is_interpreted() else (16, 20)
    results = []
    for name, operation, inputs in _cases(tasks, steps):
        exact = value_and_gradients(
            functools.partial(operation, backend="reference"), inputs, "cpu", torch.float64
        )
        for backend in ["torch"] if operation is _polar else available:
            try:
                found = value_and_gradients(functools.partial(operation, backend=backend), inputs, device)
                error = max(relative_error(found[key], exact[key]) for key in exact)
            except Exception as cause:
                warnings.warn(f"{name} raised in the {backend} backend: {cause!r}", stacklevel=2)
                error = math.inf
            results.append(Result(name, backend, error, error <= TOLERANCE))
    return results


def _cases(tasks: int, steps: int) -> Iterator[tuple[str, Callable[..., Tensor], Inputs]]:
    head = functools.partial(adapt_head, stages=(steps // 2, steps))
    for ways, shots in (5, 1), (5, 5), (20, 1), (20, 5):
        inputs = random_tasks(tasks, ways, ways * shots, steps=steps)
        yield f"adapt_head {ways}-way {shots}-shot", head, inputs
    inputs = random_tasks(tasks, 5, 5, steps=steps)
    yield "adapt_head first order", functools.partial(head, second_order=False), inputs
    yield "adapt_head euclidean", functools.partial(head, geometry="euclidean"), inputs
    for shots in 1, 5:
        inputs = random_tasks(tasks, 5, 5 * shots, queries=75, steps=steps) | random_query_terms(steps)
        # Queries of no class would tip to one or another by rounding, in the reference too.
        inputs["query"] = 10 * F.normalize(
            inputs["query"] + inputs["support"].repeat(1, 15 // shots, 1), dim=2
        )
        yield f"adapt_head with queries {shots}-shot", head, inputs
    for ways in 5, 20:
        inputs = random_tasks(tasks, ways, ways)
        pair = {"weight": inputs["weight"], "grad": inputs["support"].mT}
        yield f"stiefel_project {ways}-way", stiefel_project, pair
    yield "polar", _polar, {"matrix": inputs["support"].mT}


def _polar(matrix: Tensor, backend: str) -> Tensor:
    if backend != "reference":
        return polar(matrix)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right


def random_tasks(
    tasks: int,
    ways: int,
    support: int,
    *,
    queries: int = 7,
    features: int = 640,
    steps: int = 100,
    seed: int = 0,
) -> Inputs:
    """Tensors for `adapt_head`, on the CPU. As a backbone's, the features are correlated and of length 10."""
    generator = torch.Generator().manual_seed(seed)
    normal = functools.partial(torch.randn, generator=generator)
    return {
        "support": 10 * F.normalize(normal(tasks, support, features).add_(0.5).relu_(), dim=2),
        "labels": torch.arange(support).remainder(ways).repeat(tasks, 1),
        "query": 10 * F.normalize(normal(tasks, queries, features).add_(0.5).relu_(), dim=2),
        "weight": polar(normal(features, ways)).contiguous(),
        "bias": 0.1 * normal(ways),
        "step_sizes": 0.1 * torch.cos(0.4 * math.pi * torch.arange(steps) / steps),
        "prior_weight": torch.tensor(0.999),
    }


def random_query_terms(steps: int) -> Inputs:
    """Of about the sizes that meta-training finds."""
    noise = 0.1 * torch.randn(steps, 7, generator=torch.Generator().manual_seed(0))
    return {
        "query_terms": torch.tensor([0.3, 3.5, 5.0, 0.5, -0.5, -2.0, -0.7]) * noise.exp(),
        "neighbour_terms": torch.tensor([12.0, 0.8]),
    }


def value_and_gradients(
    operation: Callable[..., Tensor],
    inputs: Inputs,
    device: torch.device | str,
    dtype: torch.dtype | None = None,
) -> dict[str, Tensor]:
    """The result, as "value", and the gradients of a fixed loss on it, by the inputs' names."""
    moved = {name: tensor.detach().to(device) for name, tensor in inputs.items()}
    leaves = {
        name: t.to(dtype or t.dtype).requires_grad_() for name, t in moved.items() if t.is_floating_point()
    }
    with torch.enable_grad():
        value = operation(**moved | leaves)
    # Under noise alone a scalar's gradient can cancel to nearly zero, where a relative error means nothing.
    noise = torch.randn(value.shape, generator=torch.Generator().manual_seed(1))
    weights = value.detach() + noise.to(value)
    gradients = torch.autograd.grad(value, list(leaves.values()), weights, materialize_grads=True)
    return {"value": value.detach(), **dict(zip(leaves, gradients, strict=True))}


def relative_error(found: Tensor, exact: Tensor) -> float:
    """The norm of the difference over the norm of `exact`; infinite if either is not finite."""
    found, exact = found.detach().cpu().double(), exact.detach().cpu().double()
    return float(((found - exact).norm() / exact.norm().clamp(min=1e-30)).nan_to_num(math.inf, math.inf))
