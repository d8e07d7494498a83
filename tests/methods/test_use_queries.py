"""MSML's transductive loop, through the commands."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import dist_msml
from dist_msml.core.errors import UserError
from dist_msml.methods import FeatureMethod, build_method
from dist_msml.methods.base import cosine_to_means
from tests.support import evaluate, tiny_run, tiny_settings

QUERIES = "method.use_queries=true"


@pytest.fixture(scope="module")
def inductive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inductive")
    assert tiny_run(folder)["transductive"] is False
    return folder


def test_it_is_meta_trained_on_uneven_queries_and_recorded_as_transductive(tmp_path, monkeypatch):
    seen, losses = [], FeatureMethod.feature_losses
    monkeypatch.setattr(
        FeatureMethod, "feature_losses", lambda *given: (seen.append(given[4]), losses(*given))[1]
    )
    results = tiny_run(tmp_path, QUERIES, "data.train_on=train+val")
    assert results["transductive"] is True and results["query_dirichlet"] is None
    assert F.one_hot(torch.cat(seen)).sum(1).amax(1).float().mean() > 3  # even tasks have 2 of each class
    weights = load_file(tmp_path / "model.safetensors")
    assert weights["query_terms.by_step"].all() and weights["query_terms.neighbours"].all()
    assert evaluate(tmp_path)["accuracy"] == results["accuracy"]
    assert evaluate(tmp_path, "method.use_queries=false")["transductive"] is False


def test_a_finished_run_can_use_its_queries_and_predict_keeps_them_apart(inductive):
    assert evaluate(inductive, QUERIES)["transductive"] is True
    images = list(np.random.default_rng(0).integers(256, size=(8, 16, 16), dtype=np.uint8))
    classifier = dist_msml.load(inductive, QUERIES).adapt(images[:3], ["a", "b", "c"])
    together, alone = classifier.probabilities(images[3:]), classifier.probabilities(images[3:4])
    np.testing.assert_allclose(together[:1], alone, atol=1e-5)


@pytest.mark.parametrize(("queries", "classes", "gain"), [(75, 5, 0.05), (75, 1, 0), (1, 5, -0.01)])
@torch.no_grad()
def test_the_queries_help_and_few_or_one_sided_ones_do_no_harm(queries, classes, gain):
    torch.manual_seed(0)
    tasks = 3000 // queries + 100
    means, answers = 0.45 * torch.randn(tasks, 5, 64), torch.randint(classes, (tasks, queries))
    support, labels = means + torch.randn(tasks, 5, 64), torch.arange(5).expand(tasks, 5)
    query = means.take_along_dim(answers[..., None], 1) + torch.randn(tasks, queries, 64)
    method = build_method(tiny_settings(QUERIES, "method.steps=10", "method.stages=[5, 10]"))
    ours, cosine = (
        method.from_features(support, labels, query, 5, [10])[0],
        cosine_to_means(support, labels, query, 5),
    )
    accuracy = [(logits.argmax(-1) == answers).float().mean() for logits in (ours, cosine)]
    assert accuracy[0] - accuracy[1] > gain


@pytest.mark.parametrize("other", ["method.retract=true", "method.second_order=false"])
def test_settings_that_it_cannot_follow_are_refused(other):
    with pytest.raises(UserError, match=r"needs method\.retract=false method\.second_order=true"):
        tiny_settings(QUERIES, other)
