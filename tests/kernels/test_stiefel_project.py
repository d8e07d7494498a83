import functools

import pytest
import torch

from msml_kernels import polar, stiefel_project
from msml_kernels.selfcheck import relative_error
from tests.kernels.compare import assert_matches_reference, cast


def pair(*shape):
    return {"weight": polar(torch.randn(shape)), "grad": torch.randn(shape)}


@pytest.mark.parametrize(
    "shape", [(2, 1), (640, 5), (3, 65, 7), (2, 2, 33, 17), (1, 64, 32), (3, 5)], ids=str
)
def test_awkward_sizes(backend, device, shape):
    assert_matches_reference(stiefel_project, pair(*shape), backend, device, 1e-5)


def test_strided_and_broadcast_inputs(backend, device):
    def strided(weight, grad, backend):
        return stiefel_project(weight.mT, grad[:, ::2, 1:], backend=backend).mT

    inputs = {"weight": torch.randn(4, 21), "grad": torch.randn(3, 42, 5)}
    assert_matches_reference(strided, inputs, backend, device, 1e-5)


def test_bf16_and_mixed_types(backend, device):
    inputs = cast(pair(2, 70, 5), torch.bfloat16)
    found = assert_matches_reference(
        stiefel_project, inputs, backend, device, torch.finfo(torch.bfloat16).eps
    )
    assert found["value"].dtype == torch.bfloat16
    mixed = stiefel_project(inputs["weight"].float().to(device), inputs["grad"].to(device), backend=backend)
    assert mixed.dtype == torch.float32


def test_autocast_changes_nothing(backend, device):
    inputs = cast(pair(9, 3), device=device)
    with torch.autocast(device.type, torch.bfloat16):
        found = [stiefel_project(**inputs, backend=name) for name in (backend, "auto")]
    torch.testing.assert_close(found, [stiefel_project(**inputs, backend="reference")] * 2)


def test_it_is_geoopts_riemannian_gradient(geoopt, backend, device):
    weight, grad = pair(3, 40, 5).values()
    projected = stiefel_project(weight.to(device), grad.to(device), backend=backend).cpu()
    manifold = geoopt.CanonicalStiefel()
    torch.testing.assert_close(projected, manifold.egrad2rgrad(weight, grad))
    assert manifold.check_vector_on_tangent(weight, projected)


def test_second_derivatives(backend, device):
    def gradients(weight, grad, backend):
        loss = stiefel_project(weight, grad, backend=backend).square().sum()
        return torch.cat(torch.autograd.grad(loss, (weight, grad), create_graph=True))

    assert_matches_reference(gradients, pair(2, 9, 3), backend, device, 1e-5)


def test_grad_under_vmap_inside_autograd(backend, device):
    def inner_loop(weight, grad, backend):
        def loss(weight, grad):
            return stiefel_project(weight, grad, backend=backend).square().sum()

        return torch.func.vmap(torch.func.grad(loss), in_dims=(None, 1))(weight, grad)

    inputs = {"weight": polar(torch.randn(9, 3)), "grad": torch.randn(9, 2, 3)}
    assert_matches_reference(inner_loop, inputs, backend, device, 1e-5)


def test_vmap_inside_autograd(backend, device):
    def mapped(weight, grad, backend):
        return torch.func.vmap(functools.partial(stiefel_project, backend=backend))(weight, grad)

    assert_matches_reference(mapped, pair(2, 9, 3), backend, device, 1e-5)


def test_nested_grad_and_jacobians(backend, device):
    weight, grad = cast(pair(3, 2), device=device).values()

    def derivatives(name):
        project = functools.partial(stiefel_project, grad=grad, backend=name)
        slope = torch.func.grad(lambda w: project(w).square().sum())
        with torch.no_grad():
            return torch.func.grad(lambda w: slope(w).square().sum())(weight), torch.func.jacrev(project)(
                weight
            )

    assert max(map(relative_error, derivatives(backend), derivatives("reference"))) < 1e-5


def test_an_empty_batch(backend, device):
    empty = torch.empty(0, 4, 2, device=device)
    assert stiefel_project(empty, empty, backend=backend).shape == (0, 4, 2)
