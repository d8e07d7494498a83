"""The inner loop against things that share no code with it."""

import pytest
import torch
import torch.nn.functional as F

from msml_kernels import adapt_head
from msml_kernels.selfcheck import random_tasks, relative_error
from tests.kernels.compare import cast


@pytest.mark.parametrize("retract", [False, True])
def test_the_reference_is_riemannian_descent_on_the_cross_entropy(geoopt, retract):
    inputs = cast(random_tasks(1, 3, 7, features=11, steps=4 if retract else 1), torch.float64)
    (support,), (labels,), (query,), weight, bias, step_sizes, prior = inputs.values()
    logits = adapt_head(**inputs, stages=[len(step_sizes)], retract=retract, backend="reference")
    manifold = geoopt.CanonicalStiefel()
    for step_size in step_sizes:
        grad, bias_grad = torch.func.grad(lambda w, b: F.cross_entropy(support @ w + b, labels), (0, 1))(
            weight, bias
        )
        weight = prior * weight - step_size * manifold.egrad2rgrad(weight, grad)
        weight, bias = manifold.projx(weight) if retract else weight, prior * bias - step_size * bias_grad
    assert relative_error(logits[0, 0], query @ weight + bias) < 1e-12


@pytest.mark.parametrize("name", ["reference", "torch"])
@pytest.mark.parametrize("options", [{}, {"geometry": "euclidean"}, {"retract": True}], ids=str)
def test_second_order_matches_finite_differences(name, options):
    inputs = cast(random_tasks(2, 2, 3, queries=2, features=6, steps=3), torch.float64)
    labels = inputs.pop("labels")

    def logits(*tensors):
        named = dict(zip(inputs, tensors, strict=True))
        return adapt_head(**named, labels=labels, stages=[1, 3], backend=name, **options)

    assert torch.autograd.gradcheck(logits, [tensor.requires_grad_() for tensor in inputs.values()])


def test_first_order_matches_a_derived_gradient_and_differs_from_second(backend, device):
    """W' = g W - a (G - W G^T W) with G constant pulls V back to g V + a (V W^T G + G W^T V)."""
    inputs = cast(random_tasks(1, 3, 7, features=11, steps=3), device=device)
    (support,), (labels,), (query,), weight, bias, step_sizes, prior = cast(inputs, torch.float64).values()
    visited = []
    for step_size in step_sizes:
        error = ((support @ weight + bias).softmax(1) - F.one_hot(labels)) / 7
        grad = support.T @ error
        visited.append((step_size, weight, grad))
        weight = prior * weight - step_size * (grad - weight @ grad.T @ weight)
        bias = prior * bias - step_size * error.sum(0)
    d_logits = torch.randn(7, 3, dtype=torch.float64).to(device)
    pulled = query.T @ d_logits
    for step_size, weight, grad in reversed(visited):
        pulled = prior * pulled + step_size * (pulled @ weight.T @ grad + grad @ weight.T @ pulled)

    def gradients(second_order):
        leaves = [inputs[name].requires_grad_() for name in ("weight", "bias", "support")]
        logits = adapt_head(**inputs, stages=[3], second_order=second_order, backend=backend)
        return torch.autograd.grad(logits[0, 0], leaves, d_logits.float(), materialize_grads=True)

    d_weight, d_bias, d_support = gradients(second_order=False)
    assert relative_error(d_weight, pulled) < 1e-5
    assert relative_error(d_bias, prior**3 * d_logits.sum(0)) < 1e-5
    assert not d_support.any()
    assert relative_error(gradients(second_order=True)[0], pulled) > 0.1


def test_a_second_derivative_of_the_fused_loop_raises(backend, device):
    inputs = cast(random_tasks(1, 2, 2, features=9, steps=2), device=device)
    weight = inputs["weight"].requires_grad_()
    loss = adapt_head(**inputs, stages=[2], backend=backend).square().sum()
    with pytest.raises(RuntimeError, match="reference"):
        torch.autograd.grad(loss, weight, create_graph=True)
