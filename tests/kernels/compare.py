import torch

from msml_kernels.selfcheck import relative_error, value_and_gradients


def assert_matches_reference(operation, inputs, backend, device, tolerance=1e-4, **options):
    """The value and every gradient, against the reference in float64."""
    exact = value_and_gradients(
        lambda **tensors: operation(**tensors, **options, backend="reference"), inputs, "cpu", torch.float64
    )
    found = value_and_gradients(
        lambda **tensors: operation(**tensors, **options, backend=backend), inputs, device
    )
    assert {name: t.shape for name, t in found.items()} == {name: t.shape for name, t in exact.items()}
    errors = {name: relative_error(found[name], exact[name]) for name in exact}
    assert max(errors.values()) <= tolerance, errors
    return found


def cast(inputs, dtype=None, device=None):
    return {name: t.to(device, dtype if t.is_floating_point() else None) for name, t in inputs.items()}
