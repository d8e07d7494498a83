"""Pretraining with Muon, a cosine classifier and smaller images."""

import numpy as np
import pytest
import torch
from torch import nn

from dist_msml.core.errors import UserError
from dist_msml.data.augment import DRAWS, Transform
from dist_msml.settings import DataSettings
from dist_msml.training.muon import Muon, even_out
from dist_msml.training.objectives.classes import CosineLayer
from tests.support import ROOT, last_weights, metrics, tiny_run

ONLY = ("train.steps=0", "model.dropout=0")


@pytest.mark.parametrize("shape", [(8, 72), (72, 8)])
def test_evening_out_keeps_the_singular_vectors_and_brings_the_values_near_one(shape):
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=generator), full_matrices=False)
    values = 1e-4 * torch.logspace(0, -1.3, 8)
    core = left.T @ even_out(left * values @ right) @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert 0.65 < core.diag().min() <= core.diag().max() < 1.25


def test_a_step_ignores_the_layout_and_the_scales_of_filter_and_gradient():
    start, *gradients = torch.randn(3, 8, 4, 3, 3, generator=torch.Generator().manual_seed(0))

    def stepped(scale, layout):
        weight = nn.Parameter((scale * start).contiguous(memory_format=layout))
        optimizer = Muon([weight], 0.05)
        for gradient in gradients:
            weight.grad = gradient / scale
            optimizer.step()
        return weight.detach()

    moved = stepped(1, torch.contiguous_format)
    torch.testing.assert_close(stepped(100, torch.channels_last), moved)
    assert ((moved - start * 8**0.5 / start.norm()) * sum(gradients)).sum() < 0


def test_in_meta_training_muon_moves_the_filters_and_holds_their_norms(tmp_path):
    name, common = "backbone.net.blocks.1.weight", ("pretrain.epochs=0", "train.lr=1e-9")
    for rate in (None, 0.05):
        tiny_run(tmp_path / str(rate), *common, f"train.muon_lr={rate}")
    start, moved = (last_weights(tmp_path / folder)[name] for folder in ("None", "0.05"))
    assert (moved - start).norm() > 0.05 * start.norm()
    torch.testing.assert_close(moved.norm(), start.norm())


def test_a_filter_without_a_gradient_stays_finite():
    weight = nn.Parameter(torch.ones(4, 1, 3, 3))
    weight.grad = torch.zeros_like(weight)
    Muon([weight], 0.05).step()
    torch.testing.assert_close(weight.detach(), torch.full_like(weight, 1 / 3))


def test_the_cosine_classifier_ignores_lengths():
    layer = CosineLayer(6, 3)
    logits = layer(7 * layer.weight)
    torch.testing.assert_close(logits.diag(), torch.full((3,), 10.0))
    torch.testing.assert_close(layer(layer.weight), logits)


def test_muon_trains_the_filters_faster_than_sgd(tmp_path):
    brief = (*ONLY, "pretrain.batch=100", "pretrain.epochs=2", "pretrain.classifier=cosine")
    tiny_run(tmp_path / "sgd", *brief)
    tiny_run(tmp_path / "muon", *brief, "pretrain.muon_lr=0.1")
    sgd, muon = (metrics(tmp_path / name, "pretrain")[-1]["loss"] for name in ("sgd", "muon"))
    assert muon < sgd
    filters = [weight for weight in last_weights(tmp_path / "muon").values() if weight.dim() == 4]
    assert [float(weight.norm()) for weight in filters] == pytest.approx([8**0.5] * 4, rel=0.01)


def test_another_backbone_is_left_to_sgd_and_the_run_says_so(tmp_path, capsys):
    tiny_run(tmp_path, *ONLY, f"model.backbone={ROOT}/examples/strided.py:strided", "pretrain.muon_lr=0.1")
    assert "SGD trains all of this backbone" in capsys.readouterr().err


def test_smaller_images_show_the_same_crop():
    data = DataSettings(size=8, resize=12, channels=1, mean=[0], std=[1])
    ramp = (10 * torch.arange(12)[:, None] + 5 * torch.arange(12)).to(torch.uint8)[None, ..., None]
    shrink = Transform(data, torch.device("cpu"), side=4)
    small = shrink(ramp, shrink.noise(np.zeros((1, DRAWS))))
    torch.testing.assert_close(small, nn.functional.avg_pool2d(Transform(data, torch.device("cpu"))(ramp), 2))


def test_a_backbone_pretrained_on_smaller_images_is_tested_at_full_size(tmp_path):
    tiny_run(tmp_path, *ONLY, "data.size=32", "pretrain.scale=0.5", "method.head_start=learned")
    assert last_weights(tmp_path)["weight"].shape == (8 * 2 * 2, 5)


def test_a_scale_that_the_backbone_cannot_take_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UserError, match=r"shape \(1, 8, 8\); set pretrain.scale=1"):
        tiny_run(tmp_path / "run", "pretrain.scale=0.5")
    assert not (tmp_path / "run").exists()
