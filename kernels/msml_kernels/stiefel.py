"""The gradient on the Stiefel manifold, under its canonical metric."""

import torch
from torch import Tensor

from msml_kernels import backends, reference


def stiefel_project(weight: Tensor, grad: Tensor, *, backend: str = "auto") -> Tensor:
    """[..., d, n] -> grad - weight grad^T weight. Leading dimensions broadcast.

    Computed in float32 or better, also under autocast, and returned in the inputs' type.
    Differentiable to any order, and works under `torch.func.vmap` and `torch.func.grad`.
    """
    backends.choose(backend, weight.device, "it is not built")
    dtype = backends.exact_dtype(backends.result_dtype(weight, grad), weight.device)
    with backends.no_autocast(weight.device):
        projected = reference.stiefel_project(weight.to(dtype), grad.to(dtype))
    return projected.to(torch.promote_types(weight.dtype, grad.dtype))
