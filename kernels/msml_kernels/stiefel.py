"""The gradient on the Stiefel manifold, under its canonical metric."""

import torch
from torch import Tensor

from msml_kernels import backends, reference


def stiefel_project(weight: Tensor, grad: Tensor, *, backend: str = "auto") -> Tensor:
    """[..., d, n] -> grad - weight grad^T weight. Leading dimensions broadcast.

    Computed in float32 or better, also under autocast, and returned in the inputs' type.
    Differentiable to any order, and works under `torch.func.vmap` and `torch.func.grad`.
    """
    if weight.shape != grad.shape or weight.dtype != grad.dtype or weight.ndim < 2:
        weight, grad = _alike(weight, grad)
    usual = backend == "auto" and weight.is_cpu and grad.is_cpu and weight.dtype == torch.float32
    if usual and not torch.is_autocast_enabled("cpu"):  # for one matrix, choosing costs a third of the work
        return _project(weight, grad)
    device, dtype = weight.device, weight.dtype
    if grad.device != device or not dtype.is_floating_point:
        given = f"{dtype} on {device} and {grad.device}"
        raise ValueError(f"weight and grad must be floating-point and on one device, not {given}")
    backend = backends.choose(backend, device, dtype, weight.shape[-1])
    if backend == "triton" and weight.numel():
        from msml_kernels import stiefel_triton

        return stiefel_triton.project(weight, grad)
    project = reference.stiefel_project if backend == "reference" else _project
    exact = backends.exact_dtype(torch.promote_types(dtype, torch.float32), device)
    with backends.no_autocast(device):
        return (
            project(weight, grad) if exact == dtype else project(weight.to(exact), grad.to(exact)).to(dtype)
        )


def _project(weight: Tensor, grad: Tensor) -> Tensor:
    if weight.ndim == 2:
        return grad.addmm(weight, grad.T.mm(weight).neg_())
    if weight.ndim == 3 and weight.shape[2] < 8:  # BLAS is several times faster on long rows than on short
        return grad - weight.mT.bmm(grad).bmm(weight.mT).mT
    if weight.ndim == 3:
        return grad.baddbmm(weight, grad.mT.bmm(weight), alpha=-1)
    return _project(weight.flatten(0, -3), grad.flatten(0, -3)).reshape(weight.shape)


def _alike(weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Both in their common shape and type."""
    sizes = zip(weight.shape[::-1], grad.shape[::-1], strict=False)
    if weight.ndim < 2 or weight.shape[-2:] != grad.shape[-2:] or any(1 != a != b != 1 for a, b in sizes):
        raise ValueError(
            f"weight and grad must both be [..., d, n], not {list(weight.shape)} and {list(grad.shape)}"
        )
    dtype = torch.promote_types(weight.dtype, grad.dtype)
    weight, grad = torch.broadcast_tensors(weight.to(dtype), grad.to(dtype))
    return weight, grad
