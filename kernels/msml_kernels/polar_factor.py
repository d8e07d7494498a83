"""The polar factor: the nearest matrix with orthonormal columns."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from msml_kernels.backends import is_traced

# Eigenvalues of W^T W below this share of their sum count as zero. Float32 rounding of W leaves 1e-14.
FLOOR = 1e-10


def polar(matrix: Tensor) -> Tensor:
    """[..., d, n] -> W (W^T W)^(-1/2), in W's type.

    Differentiable, also where singular values repeat, and never waits for the device. Directions whose
    singular value is below about 1e-5 of W's norm are dropped, so a rank-deficient W gives a partial
    isometry and moderate gradients. With n > d the rows come out orthonormal.
    """
    if matrix.ndim < 2 or not matrix.is_floating_point():
        raise ValueError(
            f"matrix must be floating-point [..., d, n], not {matrix.dtype} {list(matrix.shape)}"
        )
    if matrix.shape[-1] > matrix.shape[-2]:
        return polar(matrix.mT).mT.contiguous()
    rows = matrix.mT.double()  # W^T W squares the condition number
    return (inverse_sqrt(rows @ rows.mT) @ rows).mT.to(matrix.dtype).contiguous()


def inverse_sqrt(gram: Tensor) -> Tensor:
    """Positive semi-definite [..., n, n], float64 -> its inverse square root, zero on its null space."""
    scale = gram.detach().diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    scale = torch.where(scale > 0, scale, 1.0)
    if gram.is_cpu:
        root = (_ByEigenvalues.apply if is_traced(gram) else _ByEigenvalues.forward)(gram / scale)[0]
    else:  # on a GPU eigh waits for the device, and is slow on batches
        root = by_quadrature(gram / scale)
    # With x = FLOOR / (eigenvalue + FLOOR), the factor 1 + x/2 - 3x^2/2 undoes the shift by FLOOR up to
    # x^2, and is zero at x = 1.
    root_x = FLOOR * root @ root
    once = root @ root_x
    return root.add(once, alpha=0.5).sub(once @ root_x, alpha=1.5) * scale.rsqrt()


def by_quadrature(gram: Tensor) -> Tensor:
    """(A + FLOOR)^(-1/2) for A of trace 1, as (2/pi) times the integral of (A + FLOOR + t^2)^-1 over t > 0.

    All nodes go through one batched Cholesky factorisation, so there is no iteration to launch.
    """
    shifts, root_weights = _nodes(gram.shape[-1], gram.device)
    lower = torch.linalg.cholesky_ex(gram.unsqueeze(-3) + shifts).L
    halves = torch.linalg.solve_triangular(lower, root_weights, upper=False).flatten(-3, -2)
    return halves.mT @ halves


@functools.cache
def _nodes(n: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """FLOOR + t^2 and the root of t's weight, each times the identity: [nodes, n, n]. Exact to 1e-9.

    The trapezoid rule in log t, stretched doubly exponentially beyond both ends of the spectrum.
    """
    step, low, high = 0.4, math.log(FLOOR) / 2 - 2, 2.0
    with torch.inference_mode(False):
        v = torch.arange(low - 3.2, high + 3.2, step, dtype=torch.float64, device=device)[:, None, None]
        above, below = (v - high).exp(), (low - v).exp()
        t = (v + above - below).exp()
        weights = 2 / math.pi * step * t * (1 + above + below)
        eye = torch.eye(n, dtype=torch.float64, device=device)
        return (FLOOR + t * t) * eye, weights.sqrt() * eye


class _ByEigenvalues(torch.autograd.Function):
    """(A + FLOOR)^(-1/2). Autograd's rule for eigh divides by gaps between eigenvalues; this one by sums."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gram: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # eigh raises on NaN. The caller's own product carries the NaN on, as it does on a GPU.
        values, vectors = torch.linalg.eigh(gram.nan_to_num(0.0, 0.0, 0.0))
        roots = (values.clamp(min=0) + FLOOR).sqrt().unsqueeze(-2)
        return (vectors / roots) @ vectors.mT, roots, vectors

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*inputs, *output[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Tensor:
        gram, roots, vectors = ctx.saved_tensors
        if torch.is_grad_enabled():  # this gradient may be differentiated in its turn
            return torch.func.vjp(by_quadrature, gram)[1](grad)[0]
        slopes = -1 / (roots * roots.mT * (roots + roots.mT))
        return vectors @ (vectors.mT @ grad @ vectors * slopes) @ vectors.mT
