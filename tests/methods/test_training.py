"""The examples and the recipes, through the trainer."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dist_msml
from dist_msml.core.errors import UserError
from dist_msml.methods import build_method
from dist_msml.runs.trained import load_trained
from dist_msml.settings.recipes import load_settings, recipe_names
from dist_msml.training.run import train
from tests.methods.cases import META_TRAINED, METHODS
from tests.support import ROOT, assert_same_weights, evaluate, last_weights, metrics, tiny_run

RECIPES = [name for name in recipe_names() if re.match("metasgd|maml|fomaml|anil|protonet", name)]
MATCHING = f"method.name={ROOT}/examples/matching.py:Matching"
MAP = ["model.options.pools=3"]
STRIDED = f"model.backbone={ROOT}/examples/strided.py:strided"


def test_a_method_of_ones_own(tmp_path):
    results = tiny_run(tmp_path, MATCHING, "method.options.sharpness=20")
    assert results["accuracy"] > 30
    assert 0 < abs(last_weights(tmp_path)["log_sharpness"].exp() - 20) < 2


@pytest.mark.parametrize("name", ["msml", "metasgd"])
def test_a_backbone_of_ones_own(tmp_path, name):
    options = "model.options.width=6", "model.norm=support", "method.step_size=0.01", "train.steps=2"
    assert tiny_run(tmp_path, STRIDED, f"method.name={name}", *options)["accuracy"] > 30
    assert last_weights(tmp_path)["backbone.net.0.weight"].shape == (6, 1, 3, 3)


@pytest.mark.parametrize("example", ["matching.py", "strided.py"])
def test_the_docs_show_the_examples_as_they_are(example):
    code = (ROOT / "examples" / example).read_text()
    assert (
        code[re.search("^(class|def) ", code, re.MULTILINE).start() :]
        in (ROOT / "docs/extending.md").read_text()
    )


@pytest.mark.parametrize("name", RECIPES)
def test_only_the_papers_recipes_are_transductive_or_train_on_validation(name):
    settings = load_settings(name)
    paper = "_paper" in name
    assert build_method(settings).backbone.transductive == paper == (settings.data.train_on == "train+val")
    if shape := re.search(r"(\d+)way_(\d+)shot", name):
        assert (settings.episode.ways, settings.episode.shots) == tuple(map(int, shape.groups()))


def test_metasgd_trains_its_step_sizes_and_keeps_its_head_on_the_manifold(tmp_path):
    small = ["data.path=synthetic", "data.size=16", "model.options.width=12", "episode.queries=2"]
    short = ["train.steps=4", "train.tasks_per_step=2", "train.log_every=2", "eval.val_episodes=4"]
    both = ["method.geometry=stiefel", "method.prior_weight=learned", "method.retract=true"]
    place = [f"run.dir={tmp_path}", "eval.episodes=4", "device=cpu", "wandb.mode=disabled"]
    train(load_settings("metasgd_omniglot", small + short + both + place))
    weights, logged = last_weights(tmp_path), metrics(tmp_path, "train")[-1]
    assert weights["step_sizes.backbone"].std() > 1e-4 and weights["prior_weight"] != 1
    torch.testing.assert_close(weights["weight"].T @ weights["weight"], torch.eye(5))
    assert logged["adapted_manifold_distance"] < 1e-5 and logged["adaptation"] > 0


@pytest.mark.parametrize("name", META_TRAINED)
def test_a_meta_trained_method_has_a_recipe_that_fills_eight_ranks(name):
    settings = load_settings(f"{name.replace('-', '_')}_mini")
    assert settings.method.name == name and settings.train.tasks_per_step >= 8


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    tiny_run(folder, *MAP, "method.name=protonet", "train.steps=0", "eval.episodes=2")
    return folder


@pytest.mark.parametrize("name", META_TRAINED)
def test_a_meta_trained_method_trains_scores_again_and_predicts(tmp_path, pretrained, name):
    keys = [f"method.{key}={value}" for key, value in METHODS[name].items()]
    brief = ["train.steps=2", "train.tasks_per_step=2", "eval.episodes=4", "eval.val_episodes=2"]
    results = tiny_run(tmp_path, *MAP, *keys, *brief, f"pretrain.reuse={pretrained}")
    assert not results["transductive"] and evaluate(tmp_path)["accuracy"] == results["accuracy"]
    start, end = load_file(pretrained / "pretrained.safetensors"), last_weights(tmp_path)
    assert not torch.equal(*(weights["backbone.net.blocks.0.weight"] for weights in (start, end)))
    images = list(np.random.default_rng(0).integers(0, 256, (7, 16, 16), np.uint8))
    classifier = dist_msml.load(tmp_path).adapt(images[:5], [0, 0, 1, 2, 2])
    together = classifier.probabilities(images[5:])
    np.testing.assert_allclose(classifier.probabilities(images[5:6]), together[:1], atol=1e-5)
    for key in load_trained(tmp_path).method.training_keys:
        with pytest.raises(UserError, match=f"method.{key}: only training uses this"):
            evaluate(tmp_path, f"method.{key}={7 if key.startswith('train_') else 0.25}")


def test_a_spatial_method_pretrains_as_any_other(tmp_path, pretrained):
    tiny_run(tmp_path, *MAP, "method.name=frn", "train.steps=0", "eval.episodes=2")
    ours, theirs = (load_file(folder / "pretrained.safetensors") for folder in (tmp_path, pretrained))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    pooled = evaluate(tmp_path, "method.name=protonet")
    assert pooled["accuracy"] == evaluate(pretrained)["accuracy"]


def test_frozen_features_train_as_images_do_under_a_methods_own_dropout(tmp_path):
    frozen = [
        "method.name=feat",
        "pretrain.epochs=0",
        "train.backbone=none",
        "model.dropout=0",
        "train.steps=2",
    ]
    frozen += ["train.optimizer=sgd", "eval.episodes=2", "eval.val_episodes=2"]
    tiny_run(tmp_path / "features", *frozen, "train.augment.rotate=0")
    tiny_run(tmp_path / "images", *frozen, "train.augment.rotate=1e-9")
    assert_same_weights(tmp_path / "features", tmp_path / "images", atol=1e-5)
