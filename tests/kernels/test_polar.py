import pytest
import torch

from msml_kernels import polar, polar_factor, stiefel_project
from msml_kernels.selfcheck import relative_error


@pytest.fixture(params=["as the device has it", "quadrature"])
def _each_method(request, monkeypatch):
    """The quadrature is the GPU's method. This runs it on a CPU too."""
    if request.param == "quadrature":
        for name in "apply", "forward":
            monkeypatch.setattr(
                polar_factor._ByEigenvalues, name, lambda gram: [polar_factor.by_quadrature(gram)]
            )


pytestmark = pytest.mark.usefixtures("_each_method")


def off_manifold(weight):
    return (weight.mT @ weight - torch.eye(weight.shape[-1]).to(weight)).abs().max()


@pytest.mark.parametrize("shape", [(4, 1), (5, 5), (640, 5), (2, 3, 64, 20), (128, 100), (2, 3, 8)], ids=str)
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_it_is_geoopts_nearest_point(geoopt, device, shape, scale):
    matrix = torch.randn(shape) * scale
    found = polar(matrix.to(device))
    assert found.is_contiguous()
    assert relative_error(found, geoopt.Stiefel().projx(matrix.double())) < 1e-6


def test_strongly_correlated_class_means(device):
    means = (torch.randn(640, 1).relu() + 0.002 * torch.randn(640, 5)).to(device)
    assert torch.linalg.cond(means) > 500
    assert off_manifold(polar(means)) < 1e-5


def test_an_orthonormal_matrix_is_unchanged(device):
    weight = torch.linalg.qr(torch.randn(640, 20, dtype=torch.float64)).Q.float().to(device)
    torch.testing.assert_close(polar(weight), weight, rtol=2e-7, atol=1e-8)


def test_errors_do_not_build_up_over_many_steps(device):
    weight = polar(torch.randn(64, 5, device=device))
    for grad in torch.randn(1000, 64, 5, device=device):
        weight = polar(weight - 0.01 * stiefel_project(weight, grad))
    assert off_manifold(weight) < 1e-6


@pytest.mark.parametrize("orthonormal", [False, True], ids=["distinct", "repeated singular values"])
def test_derivatives_match_finite_differences(device, orthonormal):
    matrix = torch.randn(2, 5, 3, dtype=torch.float64).to(device)
    matrix = (polar(matrix) if orthonormal else matrix).requires_grad_()
    assert torch.autograd.gradcheck(polar, matrix)
    assert torch.autograd.gradgradcheck(polar, matrix, fast_mode=True)


@pytest.mark.parametrize("rank", [0, 1, 4])
def test_rank_deficiency_gives_a_partial_isometry_and_moderate_gradients(device, rank):
    means = torch.randn(64, 5).relu()
    means[:, rank:] = means[:, :1] if rank else 0
    means = means.to(device).requires_grad_()
    found = polar(means)
    expected = (torch.arange(5) < rank).float()
    torch.testing.assert_close(torch.linalg.svdvals(found.detach().cpu()), expected, rtol=0, atol=1e-4)
    assert torch.autograd.grad(found, means, torch.randn_like(found))[0].abs().max() < 10


def test_nan_passes_through_and_stays_in_its_matrix(device):
    matrices = torch.randn(2, 6, 3, device=device)
    matrices[1, 0, 0] = torch.nan
    found = polar(matrices)
    assert found[0].isfinite().all() and found[1].isnan().any()


def test_vmap_inside_autograd(device):
    weight, weights = (
        polar(torch.randn(2, 6, 3, device=device)).requires_grad_(),
        torch.randn(2, 6, 3, device=device),
    )
    mapped, whole = (torch.autograd.grad(f(weight), weight, weights) for f in (torch.func.vmap(polar), polar))
    torch.testing.assert_close(mapped, whole)


def test_autocast_and_bf16(device):
    matrix = torch.randn(9, 3, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert off_manifold(polar(matrix).double()) < 1e-6
    assert polar(matrix.bfloat16()).dtype == torch.bfloat16
