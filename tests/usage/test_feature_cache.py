"""An image is embedded once for a backbone, and a cached feature is never a stale one."""

import numpy as np
import pytest
import torch

from dist_msml.core.borrowed import borrowed
from dist_msml.core.files import cache_dir
from dist_msml.core.world import World
from dist_msml.data.dataset import open_dataset
from dist_msml.data.pool import Pool
from dist_msml.data.writer import write_arrays
from dist_msml.evaluation.features import FeatureBank
from dist_msml.methods import build_method
from dist_msml.models.backbone import Backbone
from tests.support import evaluate, tiny_run, tiny_settings

CPU = torch.device("cpu")
NETWORK = """
from torch import nn
def Net(channels):
    return nn.Sequential(nn.Conv2d(channels, 8, 3), Squash(), nn.Flatten())
class Squash(nn.Module):
    def forward(self, x):
        return x.{}()
"""


@pytest.fixture
def embedded(monkeypatch):
    """Gets an entry for each batch that a FeatureBank embeds."""
    batches, fill, forward = [], FeatureBank._fill, Backbone.forward

    def counted(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Backbone, "forward", lambda *given: (batches.append(1), forward(*given))[1])
            fill(*arguments)

    monkeypatch.setattr(FeatureBank, "_fill", counted)
    return batches


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_MSML_CACHE", str(tmp_path / "cache"))
    for seed, name in enumerate(("one", "other")):
        pixels = np.random.default_rng(seed).integers(256, size=(3, 2, 20, 20, 20), dtype=np.uint8)
        splits = {
            split: {f"{split}{c}": list(images) for c, images in enumerate(classes)}
            for split, classes in zip(("train", "val", "test"), pixels, strict=True)
        }
        write_arrays(tmp_path / name, splits, name="noise")
    return tmp_path


def features(data, *overrides, rows=range(40), split="val", bf16=False):
    settings, rows = tiny_settings(f"data.path={data / 'one'}", *overrides), np.array(rows)
    pool = Pool(open_dataset(settings.data.path), [split], settings.data, 10**8, CPU)
    return FeatureBank(build_method(settings).backbone, pool, [rows], settings.data, World(CPU, bf16))[rows]


def test_all_that_changes_a_feature_changes_the_key(data, embedded):
    first = features(data)
    embedded.clear()
    assert features(data, "method.name=protonet", "episode.shots=3").equal(first) and not embedded
    changes = [
        *("seed=1", "model.mirror=true", "data.mean=[0.1]", "data.std=[0.9]", "data.resize=20"),
        *("data.interpolation=bicubic", f"data.path={data / 'other'}"),
    ]
    cases = [*(([change], {}) for change in changes), ([], {"split": "train"}), ([], {"bf16": True})]
    for overrides, options in cases:
        found = features(data, *overrides, **options)
        assert not found.equal(first), (overrides, options)
        assert found.equal(features(data, *overrides, "data.cache_gb=0", **options))


def test_features_are_cached_under_the_flags_of_float32_on_a_gpu(data, embedded):
    before = features(data)
    embedded.clear()
    with borrowed(torch.backends.cudnn.conv, "fp32_precision", "ieee"):
        assert torch.equal(features(data), before) and embedded


def test_an_edited_network_with_the_same_weights_is_embedded_again(data):
    found = []
    for function in ("tanh", "relu"):
        (data / "net.py").write_text(NETWORK.format(function))
        found.append(features(data, f"model.backbone={data}/net.py:Net", "model.options=None"))
    assert found[0].min() < 0 == found[1].min()


@pytest.mark.parametrize("bf16", [False, True])
def test_a_partial_or_damaged_cache_gives_the_features_of_none(data, embedded, bf16):
    expected = features(data, "data.cache_gb=0", bf16=bf16)
    assert not (data / "cache" / "features").exists()
    features(data, rows=range(1, 40, 2), bf16=bf16)
    embedded.clear()
    assert features(data, bf16=bf16).equal(expected) and len(embedded) == 4  # of 8 batches
    (file,) = (data / "cache" / "features").glob("*/*")
    file.write_bytes(file.read_bytes()[:-50] + b"x" * 50)
    assert features(data, bf16=bf16).equal(expected) and len(embedded) > 4


def test_later_commands_embed_nothing_and_training_keeps_only_final_features(tmp_path, embedded):
    before = set(cache_dir().glob("features/*/*"))
    tiny_run(tmp_path, "seed=77", "pretrain.epochs=0", "method.centre=false", "eval.episodes=1000")
    assert len(set(cache_dir().glob("features/*/*")) - before) == 1
    embedded.clear()
    assert evaluate(tmp_path, "method.name=protonet", "episode.shots=5", "eval.episodes=50")["shots"] == 5
    assert not embedded
