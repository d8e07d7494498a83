"""Which backend runs an operation, and in what precision."""

import contextlib
import functools
import importlib.util
from collections.abc import Sequence

import torch
from torch import Tensor

BACKENDS = ("auto", "reference", "torch", "triton")
# A Triton program holds n x n matrices in registers, and works through one task alone.
MAX_WAYS = 32
MAX_SUPPORT = 256
# With queries it holds n x m matrices, where m counts the support, the queries and the ways.
MAX_WAYS_WITH_QUERIES, MAX_BASIS = 16, 256
# With one pipeline stage no load moves ahead of its place. Without maxnreg, ptxas spills to fit more
# programs on a multiprocessor, though there are seldom more programs than multiprocessors.
TRITON_OPTIONS = {"num_stages": 1, "maxnreg": 255, "enable_fp_fusion": True}


def head_backend(
    device: torch.device | str,
    *,
    ways: int,
    support: int,
    retract: bool = False,
    backend: str = "auto",
    queries: int | None = None,
) -> str:
    """The backend that `adapt_head` takes for float32 tasks with `support` support images in all.

    `queries` is their number, if the loop uses them.
    Raises ValueError, with the reason, if the backend that is named cannot run them.
    """
    return choose(backend, torch.device(device), torch.float32, ways, support, retract, queries)


def choose(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    ways: int,
    support: int = 0,
    retract: bool = False,
    queries: int | None = None,
) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if backend in ("reference", "torch"):
        return backend
    if backend == "auto" and device.type != "cuda":
        return "torch"
    obstacle = _task_obstacle(dtype, ways, support, retract, queries) or device_obstacle(device)
    if obstacle and backend == "triton":
        raise ValueError(f"the triton backend cannot run: {obstacle}")
    return "torch" if obstacle else "triton"


def _task_obstacle(
    dtype: torch.dtype, ways: int, support: int, retract: bool, queries: int | None
) -> str | None:
    if queries is not None and (ways > MAX_WAYS_WITH_QUERIES or ways + support + queries > MAX_BASIS):
        return (
            f"with queries it takes at most {MAX_WAYS_WITH_QUERIES} ways, and {MAX_BASIS} ways and images "
            f"together, not {ways} and {ways + support + queries}"
        )
    if retract:
        return "it has no retraction"
    if ways > MAX_WAYS:
        return f"it takes at most {MAX_WAYS} ways, not {ways}"
    if support > MAX_SUPPORT:
        return f"it takes at most {MAX_SUPPORT} support images, not {support}"
    if dtype == torch.float64:
        return "it computes in float32, and an input is float64"
    return None


@functools.cache
def device_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run on this device, or None if it can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    import triton

    if is_interpreted() and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"it needs a GPU, not {device.type} (TRITON_INTERPRET=1 runs it slowly on a CPU)"
    if not torch.cuda.is_available() or torch.version.hip:
        return "PyTorch finds no NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs compute capability 8.0, which {torch.cuda.get_device_name(device)} lacks"
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its driver with a C compiler, which a cluster's nodes may lack
        return f"Triton cannot start ({error})"
    return None


def is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def result_dtype(*tensors: Tensor) -> torch.dtype:
    """float64 if any of the tensors is, and otherwise float32."""
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def exact_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A type whose matrix products are as exact as `dtype`: float64, where the process has turned TF32 on.

    Turning TF32 off for the call would not reach the backward pass, and would reach other threads.
    """
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return torch.float64
    return dtype


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def is_traced(*tensors: Tensor) -> bool:
    """Whether autograd or `torch.func` is following. If not, Function.apply is tens of microseconds lost."""
    return needs_grad(*tensors) or torch._C._are_functorch_transforms_active()


def batch_first(size: int, dims: Sequence[int | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    """For a `vmap` rule: each tensor with the mapped dimension first, whether it had one or not."""
    return [
        tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=True)
    ]


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def refuse_create_graph() -> None:
    """For a hand-written reverse pass, whose own derivative autograd would silently leave out."""
    if torch.is_grad_enabled():
        raise RuntimeError('to differentiate the gradient of adapt_head, use backend="reference"')
