"""Which backend runs an operation, and in what precision."""

import contextlib
import functools

import torch
from torch import Tensor

BACKENDS = ("auto", "reference", "torch", "triton")


def head_backend(
    device: torch.device | str, *, ways: int, support: int, retract: bool = False, backend: str = "auto"
) -> str:
    """The backend that `adapt_head` takes for float32 tasks with `support` support images in all.

    Raises ValueError, with the reason, if the backend that is named cannot run them.
    """
    return choose(backend, torch.device(device), "it is not built")


def choose(backend: str, device: torch.device, obstacle: str | None) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if backend == "triton":
        raise ValueError(f"the triton backend cannot run: {obstacle}")
    return "torch" if backend == "auto" else backend


def result_dtype(*tensors: Tensor) -> torch.dtype:
    """float64 if any of the tensors is, and otherwise float32."""
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)


def exact_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A type whose matrix products are as exact as `dtype`: float64, where the process has turned TF32 on.

    Turning TF32 off for the call would not reach the backward pass, and would reach other threads.
    """
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return torch.float64
    return dtype


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
