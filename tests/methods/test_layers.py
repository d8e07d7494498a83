"""The fast convolutions and the pooled blocks, against PyTorch's plain layers, up to second derivatives."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dist_msml.models import layers, patches, winograd
from dist_msml.models.convolution import conv2d


def random(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).requires_grad_()


def derivatives(output, inputs):
    """The output, the gradient of a function of it, and the gradient of a function of that gradient."""
    first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    return output, first, torch.autograd.grad(sum(part.square().sum() for part in first), inputs)


@pytest.mark.parametrize("size", [(14, 14), (7, 7), (5, 11), (1, 9), (21, 10)])
@pytest.mark.parametrize("images", [1, 40])
def test_winograd_is_convolution(images, size):
    inputs = random(images, 3, *size), random(4, 3, 3, 3)
    expected = derivatives(F.conv2d(*inputs, padding=1), inputs)
    assert_close(derivatives(winograd.convolve(*inputs), inputs), expected)


def test_winograd_is_chosen_for_conv4_and_is_exact_enough_in_float32():
    x, weight = random(75, 64, 14, 14, dtype=torch.float32), random(1, 64, 64, 3, 3, dtype=torch.float32)
    found, expected = conv2d(x, weight, padding=1), F.conv2d(x, weight[0], padding=1)
    assert torch.equal(found, winograd.convolve(x, weight[0]))
    assert (found - expected).norm() < 2e-5 * expected.norm()


def test_winograd_runs_in_vmap():
    inputs = random(2, 3, 2, 9, 9), random(2, 4, 2, 3, 3)
    expected = torch.stack([F.conv2d(*task, padding=1) for task in zip(*inputs, strict=True)])
    assert_close(
        derivatives(torch.func.vmap(winograd.convolve)(*inputs), inputs), derivatives(expected, inputs)
    )


def test_a_wide_layer_gives_an_image_the_same_features_in_any_batch():
    block, x = layers.ConvNorm(128, 128), random(10, 128, 10, 10, dtype=torch.float32)
    block.norm.scope, block.bias.data = layers.Scope(), random(128, dtype=torch.float32)
    by_winograd, direct = block(x), torch.cat([block(part) for part in x.split(5)])
    assert 0 < (by_winograd - direct).norm() < 3e-6 * direct.norm()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [{"padding": 1}, {"stride": 2}, {"padding": "same"}, {"padding": "valid", "dilation": 2, "groups": 2}],
)
@pytest.mark.parametrize("way", ["task weights", "vmap", "loop"])
def test_each_task_is_convolved_with_its_own_filter(way, options):
    inputs = random(3, 2, 4, 7, 6), random(3, 6, 4 // options.get("groups", 1), 3, 2), random(3, 6)
    if way == "vmap":
        found = torch.func.vmap(conv2d)(*inputs, **options).flatten(0, 1)
    elif way == "loop":
        found = torch.cat([conv2d(*task, **options) for task in zip(*inputs, strict=True)])
    else:
        found = conv2d(inputs[0].flatten(0, 1), *inputs[1:], **options)
    expected = torch.cat([F.conv2d(*task, **options) for task in zip(*inputs, strict=True)])
    assert_close(derivatives(found, inputs), derivatives(expected, inputs))


@pytest.mark.parametrize("piece", [1000, patches.CPU_PIECE])
@pytest.mark.parametrize("reference", [None, 4])
@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_pooled_block_is_convolution_norm_and_pool(channels, tasks, reference, piece, monkeypatch):
    monkeypatch.setattr(patches, "CPU_PIECE", piece)
    block, x = layers.ConvNorm(channels, 12).double(), random(tasks * 20, channels, 7, 5)
    block.norm.scope = layers.Scope()
    block.norm.scope.current = layers.Pass("task", tasks, reference)
    scale, shift = block.norm.weight, block.norm.bias
    block.weight.data, scale.data, shift.data = random(12, channels, 3, 3), random(12), random(1, 12)[0]
    assert (scale < 0).any()
    full = F.conv2d(x, block.weight, padding=1).unflatten(0, (tasks, -1))
    variance, mean = torch.var_mean(full[:, :reference], (1, 3, 4), correction=0, keepdim=True)
    normalised = (full - mean) / (variance + 1e-5).sqrt() * scale[:, None, None] + shift[:, None, None]
    inputs = x, block.weight, scale, shift
    expected = derivatives(F.max_pool2d(normalised.flatten(0, 1), 2), inputs)
    assert_close(derivatives(block.pooled(x), inputs), expected)
