"""`adapt_head`: checks its arguments and hands them to a backend."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from msml_kernels import backends, queries, reference, span

NEIGHBOUR_TERMS = (12.0, 1.0)


def adapt_head(
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    weight: Tensor,
    bias: Tensor,
    step_sizes: Tensor,
    *,
    stages: Sequence[int],
    prior_weight: float | Tensor = 1.0,
    geometry: str = "stiefel",
    retract: bool = False,
    second_order: bool = True,
    backend: str = "auto",
    query_terms: Tensor | None = None,
    neighbour_terms: Tensor | None = None,
) -> Tensor:
    """Fit a linear head to each task's support set by gradient descent, and score the task's queries.

    Args:
        support: [tasks, s, d] features.
        labels: [tasks, s] integers in 0..n-1, balanced or not.
        query: [tasks, q, d] features.
        weight: [d, n] or [tasks, d, n], the head's start.
        bias: [n] or [tasks, n].
        step_sizes: [T], one for each inner step.
        stages: ascending step counts in 1..T, after which the queries are scored.
        prior_weight: multiplies the head at every step; a number or a 0-d tensor.
        geometry: "stiefel" projects each gradient, "euclidean" does not.
        retract: return to the manifold after every step.
        second_order: if False, the support loss's gradients count as constants, and `support` gets none.
        backend: "reference", "torch" or "triton" runs or raises; "auto" takes the fastest that fits.
        query_terms: [T, 7], in the order of `QUERY_TERMS`. With them the head also learns from the queries,
            so that each query's logits depend on the others.
        neighbour_terms: [2], the sharpness of a query's vote and its discount on hubs; 12 and 1 if None.

    Returns:
        Logits [len(stages), tasks, q, n], differentiable in every floating-point tensor given.
        They are float32, whatever the autocast state, or float64 if the features or the head are.
    """
    _check_tensors(support, labels, query, weight, bias, step_sizes)
    if geometry not in ("stiefel", "euclidean"):
        raise ValueError(f"geometry must be stiefel or euclidean, not {geometry!r}")
    stages = _checked_stages(stages, len(step_sizes))
    (tasks, s, d), n, device = support.shape, weight.shape[-1], support.device
    result_dtype = backends.result_dtype(support, query, weight, bias)
    asked = None if query_terms is None else query.shape[1]
    backend = backends.choose(backend, device, result_dtype, n, s, retract, asked)
    in_span = backend == "triton" or span.is_cheaper(s, d, n, stages[-1])
    loop = reference.Loop(stages, geometry == "stiefel", retract, second_order, in_span)
    dtype = backends.exact_dtype(result_dtype, device)
    arguments = (
        support.to(dtype),
        support.new_zeros(tasks, s, n, dtype=dtype).scatter_(2, labels.long().unsqueeze(2), 1.0),
        query.to(dtype),
        weight.to(dtype).expand(tasks, d, n),
        bias.to(dtype).expand(tasks, n),
        step_sizes[: stages[-1]].to(device, dtype),
        _scalar(prior_weight, device, dtype),
    )
    with backends.no_autocast(device):
        if query_terms is None and neighbour_terms is None:
            if backend == "reference":
                return reference.adapt_head(*arguments, loop).to(result_dtype)
            return span.adapt_head(*arguments, loop, backend).to(result_dtype)
        by_step, near = _checked_terms(query_terms, neighbour_terms, len(step_sizes), loop, arguments[0])
        if backend == "reference" or not asked:
            return reference.adapt_head_with_queries(*arguments, by_step, near, loop).to(result_dtype)
        return queries.adapt_head(*arguments, by_step, near, loop, backend).to(result_dtype)


def _checked_terms(
    by_step: Tensor | None, near: Tensor | None, steps: int, loop: reference.Loop, like: Tensor
) -> tuple[Tensor, Tensor]:
    if near is None:
        near = torch.stack([like.new_full((), value) for value in NEIGHBOUR_TERMS])
    shape = [steps, len(reference.QUERY_TERMS)]
    if not isinstance(by_step, Tensor) or list(by_step.shape) != shape:
        raise ValueError(f"query_terms must be a tensor of shape {shape}")
    if not isinstance(near, Tensor) or near.shape != (2,):
        raise ValueError("neighbour_terms must be a tensor of shape [2]")
    if loop.retract or not loop.second_order:
        raise ValueError("query_terms need retract=False and second_order=True")
    return by_step[: loop.stages[-1]].to(like), near.to(like)


def _scalar(prior_weight: float | Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if not isinstance(prior_weight, Tensor):
        return torch.full((), prior_weight, device=device, dtype=dtype)
    if prior_weight.ndim:
        raise ValueError(f"prior_weight must be a number or a 0-d tensor, not {list(prior_weight.shape)}")
    return prior_weight.to(device, dtype)


def _checked_stages(stages: Sequence[int], steps: int) -> tuple[int, ...]:
    problem = f"stages must be ascending step counts in 1..{steps}, not {stages!r}"
    try:
        counts = tuple(operator.index(stage) for stage in stages)
    except TypeError:
        raise ValueError(problem) from None
    if not counts or any(a >= b for a, b in itertools.pairwise((0, *counts, steps + 1))):
        raise ValueError(problem)
    return counts


def _check_tensors(
    support: Tensor, labels: Tensor, query: Tensor, weight: Tensor, bias: Tensor, step_sizes: Tensor
) -> None:
    tensors = {"support": support, "labels": labels, "query": query, "weight": weight, "bias": bias}
    for name, tensor in {**tensors, "step_sizes": step_sizes}.items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.is_floating_point() == (name == "labels") or tensor.is_complex():
            kind = "integers" if name == "labels" else "floating-point numbers"
            raise ValueError(f"{name} must hold {kind}, not {tensor.dtype}")
        if name in tensors and tensor.device != support.device:
            raise ValueError(f"{name} is on {tensor.device}, but support is on {support.device}")

    def require(holds: bool, name: str, tensor: Tensor, shape: str) -> None:
        if not holds:
            raise ValueError(f"{name} must have shape {shape}, not {list(tensor.shape)}")

    require(support.ndim == 3 and 0 not in support.shape[1:], "support", support, "[tasks, s > 0, d > 0]")
    tasks, s, d = support.shape
    require(labels.shape == (tasks, s), "labels", labels, f"[{tasks}, {s}]")
    require(query.ndim == 3 and query.shape[::2] == (tasks, d), "query", query, f"[{tasks}, q, {d}]")
    fits = weight.shape[:-1] in ((d,), (tasks, d)) and weight.shape[-1] > 0
    require(fits, "weight", weight, f"[{d}, n] or [{tasks}, {d}, n]")
    n = weight.shape[-1]
    require(bias.shape in ((n,), (tasks, n)), "bias", bias, f"[{n}] or [{tasks}, {n}]")
    require(step_sizes.ndim == 1 and len(step_sizes) > 0, "step_sizes", step_sizes, "[T > 0]")
    # Reading labels back from a GPU would stall it. There, the scatter to one-hot targets asserts the range.
    if labels.is_cpu and tasks:
        low, high = (int(end) for end in labels.aminmax())
        if low < 0 or high >= n:
            raise ValueError(f"labels must lie in 0..{n - 1} for a head of {n} ways, not in {low}..{high}")
