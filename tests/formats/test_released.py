"""Files in each released format open whole. They hold a tiny Conv4 and tiny images. Never remake them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dist_msml
from dist_msml.core.world import single_process
from dist_msml.evaluation.results import score_again
from dist_msml.reporting.runs import read_runs
from dist_msml.runs.folder import RunFolder, read_json
from dist_msml.runs.migration import upgraded_names
from dist_msml.runs.trained import load_trained
from dist_msml.training.run import train
from tests.support import last_weights, metrics


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def _inside_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_a_finished_run_scores_on_its_shards_as_it_did():
    run, recorded = load_trained("finished"), read_json(RunFolder("finished").results)
    again = score_again(run, single_process(run.settings))
    assert (again["data_hash"], again["accuracy"]) == (recorded["data_hash"], recorded["accuracy"])
    assert again["loss"] == pytest.approx(recorded["loss"], rel=1e-4)


def assert_as_finished(folder, atol):
    expected = upgraded_names(last_weights("finished"), load_trained("finished").method)
    torch.testing.assert_close(last_weights(folder), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("folder", ["stopped", "pretraining"])
def test_a_stopped_run_resumes_to_the_finished_one(folder):
    train(RunFolder(folder).settings())
    assert_as_finished(folder, atol=1e-5 if folder == "stopped" else 1e-4)
    assert [row["step"] for row in metrics(folder)] == [row["step"] for row in metrics("finished")]


def test_a_finished_run_is_repeated_and_reported_as_it_stands():
    before = {path: path.read_bytes() for path in Path("finished").iterdir()}
    assert train(RunFolder("finished").settings()) == read_runs(["finished"])[0].results
    assert {path: path.read_bytes() for path in before} == before


def test_a_pretrained_backbone_is_reused():
    train(RunFolder("finished").settings(["pretrain.reuse=finished", "run.dir=again"]))
    assert_as_finished("again", atol=1e-4)


def test_a_saved_classifier_predicts_as_its_run_does():
    dark, light, query = (np.full((16, 16), value, np.uint8) for value in (20, 220, 60))
    saved = dist_msml.Classifier.load("classifier.safetensors")
    fresh = dist_msml.load("finished").adapt([dark, light], ["dark", "light"])
    assert saved.classes == fresh.classes
    np.testing.assert_allclose(saved.probabilities(query), fresh.probabilities(query), atol=1e-5)
