"""The heads as users meet them: in `evaluate`, `train` and `predict`."""

import numpy as np
import pytest

import dist_msml
from dist_msml.core.errors import UserError
from dist_msml.methods import METHODS
from dist_msml.runs.trained import load_trained
from tests.support import evaluate, metrics, tiny_run

HEADS = [name for name, kind in METHODS.items() if not kind.meta_trains]
METASGD = ["method.name=metasgd", "model.norm=support", "pretrain.epochs=0", "train.steps=1"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    tiny_run(folder / "msml", "train.steps=1", "method.prior_weight=learned")
    tiny_run(folder / "metasgd", *METASGD)
    return folder


@pytest.mark.parametrize("run", ["msml", "metasgd"])
@pytest.mark.parametrize("name", HEADS)
def test_a_head_scores_any_run(runs, run, name):
    results = evaluate(runs / run, f"method.name={name}", "eval.episodes=8", "episode.shots=5")
    assert results["accuracy"] > 35
    assert results["transductive"] == METHODS[name].transductive


def test_centring_is_left_out_only_where_it_cannot_be_fitted(runs):
    assert load_trained(runs / "msml", ["method.name=simpleshot"]).unfitted
    assert not load_trained(runs / "metasgd", ["method.name=simpleshot"]).settings.method.centre
    with pytest.raises(UserError, match=r"needs model\.norm=frozen"):
        load_trained(runs / "metasgd", ["method.name=simpleshot", "method.centre=true"])


@pytest.mark.parametrize("name", ["msml", "protonet", "pt-map"])
def test_a_finished_run_accepts_its_search_space(runs, tmp_path, name):
    own = {"protonet": ["method.metric=euclidean"], "pt-map": ["train.steps=0"]}
    folder = runs / name if name == "msml" else tmp_path
    if name in own:
        tiny_run(folder, f"method.name={name}", "pretrain.epochs=0", "train.steps=1", *own[name])
    for key, values in METHODS[name].search_space.items():
        for value in values:
            assert getattr(load_trained(folder, [f"method.{key}={value}"]).method.settings, key) == value


def test_train_with_a_head_pretrains_and_tests(tmp_path):
    results = tiny_run(tmp_path, "method.name=simpleshot")
    assert {row["phase"] for row in metrics(tmp_path)} == {"pretrain"}
    assert evaluate(tmp_path)["accuracy"] == results["accuracy"]
    assert tiny_run(tmp_path, "method.name=simpleshot") == results
    assert load_trained(tmp_path, ["method.feature_length=2"]).method.feature_transforms[-1].log_length > 0


def test_train_with_a_head_refuses_to_leave_the_backbone_random(tmp_path):
    with pytest.raises(UserError, match="backbone would stay random"):
        tiny_run(tmp_path / "run", "method.name=tim", "pretrain.epochs=0")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("run", ["msml", "metasgd"])
@pytest.mark.parametrize("name", HEADS)
def test_a_classifier_finds_each_image_whatever_comes_with_it(runs, tmp_path, run, name):
    """All the images to classify are of one class, which would mislead a head that used them together."""
    random = np.random.default_rng(0)
    patterns = random.integers(2, size=(3, 1, 4, 4)).repeat(4, 2).repeat(4, 3) * 235
    images = (patterns + random.integers(20, size=(3, 9, 16, 16))).astype(np.uint8)
    support = {"a": list(images[0, :3]), "b": list(images[1, :2]), "c": list(images[2, :2])}
    classifier = dist_msml.load(runs / run, f"method.name={name}").adapt(support)
    together = classifier.probabilities(list(images[1, 3:]))
    assert together.argmax(1).tolist() == [1] * 6
    np.testing.assert_allclose(classifier.probabilities([images[1, 3]]), together[:1], atol=1e-5)
    classifier.save(tmp_path / "saved")
    loaded = dist_msml.Classifier.load(tmp_path / "saved")
    np.testing.assert_allclose(loaded.probabilities(list(images[1, 3:])), together, atol=1e-5)
