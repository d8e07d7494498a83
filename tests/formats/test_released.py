"""Files in each released format open whole. They hold a tiny Conv4 and grey squares. Never remake them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import dist_msml
from dist_msml.core.world import single_process
from dist_msml.runs.folder import RunFolder, read_json
from dist_msml.runs.trained import load_trained, score_again
from dist_msml.settings.recipes import fingerprint
from dist_msml.training.run import train
from tests.support import assert_same_weights, metrics


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def _inside_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_a_finished_run_scores_on_its_shards_as_it_did():
    run, recorded = load_trained("finished"), read_json(RunFolder("finished").results)
    again = score_again(run, single_process(run.settings))
    assert (again["data_hash"], again["accuracy"]) == (recorded["data_hash"], recorded["accuracy"])
    assert again["loss"] == pytest.approx(recorded["loss"], rel=1e-4)


def test_a_stopped_run_resumes_to_the_finished_one():
    train(RunFolder("stopped").settings())
    assert_same_weights("stopped", "finished", atol=1e-5)
    assert [row["step"] for row in metrics("stopped")] == [row["step"] for row in metrics("finished")]


def test_a_released_command_finds_its_folder_again():
    settings = RunFolder(Path(__file__).parent / "v1/stopped").settings()
    assert fingerprint(settings, "0" * 64) == "6c6369e9"


def test_a_pretrained_backbone_is_reused():
    train(RunFolder("finished").settings(["pretrain.reuse=finished", "run.dir=again"]))
    assert_same_weights("again", "finished", atol=1e-4)


def test_a_saved_classifier_predicts_as_its_run_does():
    dark, light, query = (np.full((16, 16), value, np.uint8) for value in (20, 220, 60))
    saved = dist_msml.Classifier.load("classifier.safetensors")
    fresh = dist_msml.load("finished").adapt([dark, light], ["dark", "light"])
    assert saved.classes == fresh.classes
    np.testing.assert_allclose(saved.probabilities(query), fresh.probabilities(query), atol=1e-5)
