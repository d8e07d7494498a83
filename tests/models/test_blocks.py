"""Activation checkpointing keeps less, and changes neither the gradients nor the names of the weights."""

import pytest
import torch

from dist_msml.methods import build_method
from dist_msml.models.blocks import blocks_of, checkpoint_blocks
from tests.support import tiny_settings

TIMM = ["model.weights=random", "model.options=None", "data.size=32", "data.resize=32"]


def gradients_and_kept_bytes(backbone, images):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
        loss = backbone(images).sin().sum()
    return torch.autograd.grad(loss, list(backbone.parameters()), materialize_grads=True), sum(kept)


@pytest.mark.parametrize(
    "name", ["conv4", "resnet12", "wrn-10-1", "test_vit", "test_convnext", "test_resnet"]
)
def test_checkpointed_blocks_give_the_same_gradients(name):
    options = TIMM if name.startswith("test_") else ["model.options=None"] * name.startswith("wrn")
    backbone = build_method(tiny_settings(f"model.backbone={name}", *options)).backbone.requires_grad_()
    images = torch.randn(4, *backbone.image_shape, generator=torch.Generator().manual_seed(0))
    names = list(backbone.state_dict())
    expected, plain = gradients_and_kept_bytes(backbone, images)
    checkpoint_blocks(backbone)
    found, kept = gradients_and_kept_bytes(backbone, images)
    assert len(blocks_of(backbone)) >= 3
    assert list(backbone.state_dict()) == names
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert kept < plain / 2
