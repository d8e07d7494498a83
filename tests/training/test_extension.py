"""Raising train.steps or pretrain.epochs."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dist_msml
from dist_msml import UserError
from dist_msml.training.loop import Loop
from tests.support import TINY, assert_same_weights, evaluate, metrics, tiny_run

OPEN = ["train.schedule=step", "train.decay_every=2", "pretrain.schedule=constant", "pretrain.batch=800"]


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return folder, tiny_run(folder, *OPEN, "pretrain.epochs=2")


def files(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_an_extended_run_ends_as_one_that_was_long_from_the_start(tmp_path, long):
    tiny_run(tmp_path, *OPEN, "train.steps=0")
    tiny_run(tmp_path, *OPEN, "train.steps=2")
    short = tiny_run(tmp_path, *OPEN, "pretrain.epochs=2", "train.steps=4")  # 4 is no validation step
    assert tiny_run(tmp_path, *OPEN, "pretrain.epochs=2") == long[1]
    assert_same_weights(tmp_path, long[0])
    torch.testing.assert_close(*(load_file(at / "model.safetensors") for at in (tmp_path, long[0])))
    assert metrics(tmp_path, "val") == metrics(long[0], "val")
    assert [row["step"] for row in metrics(tmp_path, "train")] == [2, 4, 6]
    assert evaluate(tmp_path / "earlier" / "epochs-2-steps-4")["loss"] == short["loss"]
    before = files(tmp_path)
    for shorter in (["train.steps=4"], ["train.steps=8", "train.lr=0.5"]):
        with pytest.raises(UserError, match="other settings"):
            tiny_run(tmp_path, *OPEN, "pretrain.epochs=2", *shorter)
    assert files(tmp_path) == before


def test_a_folder_named_by_its_settings_goes_on_from_the_shorter_run(tmp_path, monkeypatch, long):
    monkeypatch.chdir(tmp_path)
    short = dist_msml.run("demo", *TINY, *OPEN, "pretrain.epochs=2", "train.steps=4")
    before, starts, steps = files(short.run_dir), [], Loop._steps
    monkeypatch.setattr(Loop, "_steps", lambda self: (starts.append(self.progress.step), steps(self)))
    result = dist_msml.run("demo", *TINY, *OPEN, "pretrain.epochs=2")
    assert (starts, vars(result)) == ([4], long[1])
    assert files(short.run_dir) == before


def test_a_cosine_schedule_is_refused_with_advice_that_works(tmp_path):
    folder, quick = tmp_path / "a run", ["train.schedule=cosine", "pretrain.schedule=cosine", "train.steps=1"]
    tiny_run(folder, *quick)
    before = files(folder)
    with pytest.raises(UserError, match=r"pretrain\.schedule=cosine spreads its decay"):
        tiny_run(folder, *quick, "pretrain.epochs=2")
    with pytest.raises(UserError, match=r" train\.schedule=cosine spreads its decay") as refusal:
        tiny_run(folder, *quick, "train.steps=2")
    assert files(folder) == before
    advice = shlex.split(re.search(r"run\.dir\. (.*) saves", str(refusal.value))[1])
    tiny_run(tmp_path / "longer", *quick, "train.steps=2", *advice)
    assert not metrics(Path(tmp_path / "longer"), "pretrain")
