import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dist_msml.core.errors import UserError
from dist_msml.data.tasks import Tasks
from dist_msml.methods import build_method
from dist_msml.models.backbone import Backbone
from dist_msml.models.layers import ConvNorm, Pass
from dist_msml.models.shared_norm import shared_batch_norm
from dist_msml.models.statistics import fold_biases, freeze_statistics
from dist_msml.models.trainable import choose_trainable
from dist_msml.models.wrn import WideResNet
from dist_msml.settings.recipes import load_settings
from tests.support import tiny_settings


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_the_published_backbone_has_the_published_size():
    backbone = build_method(load_settings("msml_paper_1shot")).backbone
    assert backbone.features == 640
    assert round(sum(p.numel() for p in backbone.parameters()) / 1e6, 1) == 26.8
    assert sum(p.numel() for p in backbone.parameters() if p.requires_grad) == 282_128


@torch.no_grad()
def test_the_paper_recipe_shortens_only_features_that_would_overflow():
    ours, published = (
        build_method(load_settings("msml_paper_1shot", ["model.backbone=wrn-10-1", *changes]))
        for changes in ([], ["method.feature_limit=None"])
    )
    alike, labels = 1 + 0.05 * torch.randn(1, 5, 64), torch.arange(5)[None]
    short, long = (
        [method.from_features(x, labels, x, 5, [100]) for method in (ours, published)]
        for x in (alike, 4 * alike)
    )
    assert torch.equal(*short)
    assert long[0].isfinite().all() and not long[1].isfinite().all()


@pytest.mark.parametrize("name", ["wrn-20-2", "wrn-16-0"])
def test_an_impossible_wrn_is_named(name):
    with pytest.raises(UserError, match="the depth is one of"):
        build_method(load_settings("msml_paper_1shot", [f"model.backbone={name}"]))


def test_images_too_small_for_the_backbone_are_named():
    with pytest.raises(UserError, match=r"data\.size"):
        build_method(tiny_settings("data.size=8"))


@pytest.mark.parametrize("norm", ["frozen", "support", "batch"])
def test_each_mode_takes_the_statistics_that_it_says(norm):
    layer = nn.BatchNorm2d(3)
    for value in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(value, 0.5, 2)
    backbone = Backbone(nn.Sequential(layer, nn.Flatten()), norm, 3, 4)
    tasks = Tasks(torch.randn(3, 7, 3, 4, 4) * 3 + 1, torch.zeros(3, 2, dtype=torch.long), 2)

    def normalised(images, source):
        variance, mean = torch.var_mean(source, (0, 2, 3), correction=0)
        if norm == "frozen":
            mean, variance = layer.running_mean, layer.running_var
        return F.batch_norm(images, mean, variance, layer.weight, layer.bias).flatten(1)

    for support, query, own, other in zip(*backbone.embed(tasks), tasks.support, tasks.query, strict=True):
        torch.testing.assert_close(support, normalised(own, own))
        torch.testing.assert_close(query, normalised(other, other if norm == "batch" else own))


@pytest.mark.parametrize("trainable", ["none", "subset", "all"])
def test_folding_frozen_statistics_changes_nothing(trainable):
    block = ConvNorm(3, 5, stride=2)
    backbone = Backbone(nn.Sequential(block, nn.Flatten()), "frozen", 3, 6)
    for value in backbone.state_dict().values():
        nn.init.uniform_(value, 0.5, 2)
    choose_trainable(backbone, trainable)
    images, norm = torch.randn(4, 3, 6, 6), block.norm
    plain = F.conv2d(images, block.weight, block.bias, 2, 1)
    plain = F.batch_norm(plain, norm.running_mean, norm.running_var, norm.weight, norm.bias)
    torch.testing.assert_close(backbone(images), plain.flatten(1))


def test_dropout_depends_on_the_key_alone_and_keeps_the_mean():
    backbone = Backbone(nn.Sequential(nn.Dropout(0.3), nn.Flatten()), "frozen", 8, 32)
    ones, keys = torch.ones(6, 8, 32, 32), torch.tensor([5, 6, 2**31 - 1, 5, 0, 77])
    masks = backbone(ones, Pass(keys=keys))
    assert torch.equal(masks[0], masks[3])
    assert torch.equal(masks[2:3], backbone(ones[:1], Pass(keys=keys[2:3])))
    assert (masks == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert masks.mean() == pytest.approx(1, abs=0.02)
    assert torch.corrcoef(masks[[0, 1, 2, 4, 5]]).triu(1).abs().max() < 0.05
    assert torch.equal(backbone(ones), ones.flatten(1))


@pytest.mark.parametrize("norm", ["frozen", "support", "batch"])
def test_the_backbone_runs_once_for_each_image(norm):
    method = build_method(tiny_settings(f"model.norm={norm}"))
    seen = []
    method.backbone.net.register_forward_hook(lambda _net, inputs, _output: seen.append(len(inputs[0])))
    method(Tasks(torch.randn(2, 9, 1, 16, 16), torch.arange(3).expand(2, 3), 3), [2, 4])
    assert sum(seen) == 18


def test_shared_statistics_equal_plain_batch_norm_over_all_ranks():
    """Two ranks that hold the same images are one rank that holds them twice."""
    x, weight, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 3, 4, 4), 3, 3)
    )
    ours, theirs = ([torch.zeros(3).double(), torch.ones(3).double()] for _ in range(2))
    shared = shared_batch_norm(x, *ours, weight, bias, 0.1, 1e-5, lambda sums: sums.mul_(2))
    plain = F.batch_norm(torch.cat([x, x]), *theirs, weight, bias, True)
    torch.testing.assert_close((shared, ours), (plain[:5], theirs))
    torch.testing.assert_close(
        torch.autograd.grad(shared.sin().sum(), (x, weight, bias)),
        torch.autograd.grad(plain.sin().sum() / 2, (x, weight, bias)),
    )


def test_shared_statistics_round_a_bf16_gradient_once():
    x, grad = torch.randn(2, 64, 4, 20, 20).bfloat16()
    x.requires_grad_()
    state = torch.zeros(4), torch.ones(4), torch.rand(4) + 0.5, torch.zeros(4)
    (ours,) = torch.autograd.grad(shared_batch_norm(x, *state, 0.1, 1e-5, lambda sums: sums), x, grad)
    (exact,) = torch.autograd.grad(F.batch_norm(x.float(), *state, True), x, grad.float())
    assert (ours == exact).float().mean() > 0.99


def test_statistics_measured_after_folding_the_biases_are_right():
    backbone, images = Backbone(WideResNet(10, 1, 1, 0.0), "frozen", 1, 16), torch.randn(8, 1, 16, 16)
    with torch.no_grad():
        backbone.net.stem.bias += 0.3
    before = backbone(images)
    fold_biases(backbone)
    torch.testing.assert_close(backbone(images), before)
    freeze_statistics(backbone, images)
    torch.testing.assert_close(backbone(images), backbone(images, Pass("task")))


def test_a_wrn_of_any_depth_and_width_has_its_layers():
    net = WideResNet(16, 3, 1, 0.0)
    assert [block.second.weight.shape[0] for block in net.blocks] == [48, 48, 96, 96, 192, 192]
    assert Backbone(net, "frozen", 1, 19).features == 192


def test_a_wrn_may_widen_its_features():
    assert (
        build_method(load_settings("msml_mini_cpu", ["model.backbone=wrn-10-1-200"])).backbone.features == 200
    )
    with pytest.raises(UserError, match="features is a positive whole number"):
        WideResNet(10, 1, 3, 0.0, features=0.5)


def test_mirrored_features_are_the_mean_of_both_views_except_in_pretraining():
    net, images = WideResNet(10, 1, 3, 0.5), torch.randn(4, 3, 16, 16)
    backbone, how = Backbone(net, "frozen", 3, 16, mirror=True), Pass(keys=torch.arange(4))
    mirrored, in_batch = backbone(images, how), backbone(images, Pass("batch", momentum=0.0))
    backbone.mirror = False
    views = backbone(images, how), backbone(images.flip(-1), how)
    assert not torch.allclose(*views, atol=1e-3)
    torch.testing.assert_close(mirrored, (views[0] + views[1]) / 2)
    assert torch.equal(in_batch, backbone(images, Pass("batch", momentum=0.0)))


def test_mirroring_needs_frozen_statistics():
    with pytest.raises(UserError, match=r"model.norm=support needs model.mirror=false"):
        tiny_settings("model.mirror=true", "model.norm=support")
