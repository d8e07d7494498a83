"""The examples and the recipes, through the trainer."""

import re

import pytest
import torch

from dist_msml.methods import build_method
from dist_msml.settings.recipes import load_settings, recipe_names
from dist_msml.training.run import train
from tests.support import ROOT, last_weights, metrics, tiny_run

RECIPES = [name for name in recipe_names() if re.match("metasgd|maml|fomaml|anil|protonet", name)]
MATCHING = f"method.name={ROOT}/examples/matching.py:Matching"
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
