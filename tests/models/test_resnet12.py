import pytest
import torch
import torch.nn.functional as F

from dist_msml.core.errors import UserError
from dist_msml.methods import build_method
from dist_msml.models.layers import Pass, Scope
from dist_msml.models.resnet12 import ResNet12, TaskDropBlock
from dist_msml.settings.recipes import load_settings
from tests.support import last_weights, tiny_run

WIDTHS = [4, 10, 20, 40]


def backbone_with(*overrides):
    settings = load_settings("dinov2", ["model.backbone=resnet12", "data.size=32", *overrides])
    return build_method(settings).backbone


def published(block, images):
    """A random state dict with the field's names, and the features that it stands for."""
    state = {}

    def layer(x, conv, norm, outputs, kernel):
        weight = state[f"{conv}.weight"] = torch.randn(outputs, x.shape[1], kernel, kernel) / 5
        fields = {
            name: torch.rand(outputs) + 0.5 for name in ("running_mean", "running_var", "weight", "bias")
        }
        state.update({f"{norm}.{name}": value for name, value in fields.items()})
        state[f"{norm}.num_batches_tracked"] = torch.tensor(7)
        return F.batch_norm(F.conv2d(x, weight, padding=kernel // 2), *fields.values())

    x = images
    for number, width in enumerate(WIDTHS, 1):
        name, inner = block.format(number), x
        for step in (1, 2, 3):
            inner = layer(inner, f"{name}.conv{step}", f"{name}.bn{step}", width, 3)
            inner = F.leaky_relu(inner, 0.1) if step < 3 else inner
        shortcut = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", width, 1)
        x = F.max_pool2d(F.leaky_relu(inner + shortcut, 0.1), 2)
    return state, x.mean((2, 3))


def test_it_has_the_size_that_the_field_reports():
    with torch.device("meta"):
        net = ResNet12(3, 84, 0.1)
    counted = {name for name in net.published_names()[0] if "running" not in name}
    assert sum(net.get_parameter(name).numel() for name in counted) == 12_424_320
    assert [len(block.third.weight) for block in net.blocks] == [64, 160, 320, 640]


@pytest.mark.parametrize(
    ("container", "block", "head"),
    [
        ("model", "layer{}.0", "classifier.weight"),
        ("params", "encoder.layer{}.0", "slf_attn.w_qs.weight"),
        ("model_sd", "encoder.layer{}", "temp"),
    ],
    ids=["RFS", "FEAT", "Meta-Baseline"],
)
def test_published_checkpoints_give_their_features(tmp_path, container, block, head):
    torch.manual_seed(0)
    images, path = torch.randn(2, 3, 84, 84), tmp_path / "best.pth"
    state, expected = published(block, images)
    torch.save({container: state | {head: torch.ones(2, 40)}}, path, _use_new_zipfile_serialization=False)
    for width in (4, WIDTHS):
        backbone = backbone_with(f"model.weights={path}", f"model.options.width={width}")
        torch.testing.assert_close(backbone(images), expected, rtol=1e-4, atol=1e-3)
    with pytest.raises(UserError, match=r"shapes differ in layer1.*\[4, 3, 3, 3\] there"):
        backbone_with(f"model.weights={path}", "model.options.width=2")


def test_dropblock_drops_whole_squares_at_its_rate():
    layer = TaskDropBlock(0.1, block=3, size=10)
    layer.scope, layer.seed = Scope(), 1
    x = torch.ones(50, 16, 10, 10)
    assert layer(x) is x
    layer.scope.current = Pass(keys=torch.arange(50) * 7919)
    result = layer(x)
    dropped = (result == 0).float()
    assert dropped.mean() == pytest.approx(0.1, abs=0.015)
    corners = -F.max_pool2d(-dropped, 3, 1)
    assert torch.equal(F.max_pool2d(F.pad(corners, [2] * 4), 3, 1), dropped)
    torch.testing.assert_close(result.mean((1, 2, 3)), torch.ones(50))


def test_an_images_masks_depend_on_its_key_alone():
    torch.manual_seed(0)
    backbone = backbone_with(
        "model.options.width=4", "model.dropout=0.3", "model.options.dropblock=2"
    ).double()
    images, keys = torch.randn(1, 3, 32, 32).double().expand(4, -1, -1, -1), torch.tensor([5, 6, 7, 5])
    together = backbone(images, Pass(keys=keys))
    torch.testing.assert_close(backbone(images[:1], Pass(keys=keys[2:3]))[0], together[2])
    torch.testing.assert_close(together[0], together[3])
    assert not torch.allclose(together[0], together[1])


@pytest.mark.parametrize("option", ["options.width=0", "options.width=[4, 8]", "options.dropblock=0"])
def test_bad_options_are_named(option):
    with pytest.raises(UserError, match=r"resnet12: model\.options\.width"):
        backbone_with(f"model.{option}")


def test_it_pretrains_with_muon_and_adapts_with_meta_sgd(tmp_path):
    model = ("model.backbone=resnet12", "model.options.width=2", "model.dropout=0.1")
    method = ("method.name=metasgd", "method.steps=1", "method.stages=null", "method.stage_weights=null")
    tiny_run(tmp_path / "before", *model, *method, "pretrain.epochs=0", "train.steps=0")
    tiny_run(
        tmp_path / "after", *model, *method, "pretrain.muon_lr=0.02", "train.backbone=all", "train.steps=2"
    )
    before, after = (last_weights(tmp_path / name) for name in ("before", "after"))
    filters = [name for name, value in after.items() if name.startswith("backbone.") and value.dim() == 4]
    assert len(filters) == 16
    assert all(
        after[name].isfinite().all() and not torch.equal(before[name], after[name]) for name in filters
    )
