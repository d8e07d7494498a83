"""A run says nothing untrue, loses no file of the user's, and gives advice that works."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from torch import nn

from dist_msml.cli import main
from dist_msml.core.errors import UserError
from dist_msml.core.files import write_text
from dist_msml.data.writer import write_arrays
from dist_msml.runs.folder import RunFolder
from dist_msml.settings.recipes import load_settings
from tests.data.layouts import pictures
from tests.data.test_identity import as_version_1, photos, resaved
from tests.support import ROOT, TINY, evaluate, tiny_run, tiny_settings

QUICK = ("pretrain.epochs=0", "train.steps=0")


def refusal(*arguments):
    with pytest.raises(UserError) as caught:
        tiny_run(*arguments)
    return str(caught.value)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    tiny_run(folder, "train.steps=0")
    return folder


def dead(channels, bias):
    net = nn.Sequential(nn.Conv2d(channels, 6, 16), nn.ReLU(), nn.Flatten())
    nn.init.zeros_(net[0].weight), nn.init.constant_(net[0].bias, bias)
    return net


@pytest.mark.parametrize("bias", [-1, 2])
@pytest.mark.parametrize("method", ["protonet", "metasgd"])
def test_a_collapsed_backbone_has_no_result(tmp_path, method, bias):
    backbone = (f"model.backbone={__file__}:dead", "model.options=None", f"model.options.bias={bias}")
    head = ["method.head_start=learned", "method.step_size=1e-9"] * (method == "metasgd")
    assert "has collapsed" in refusal(tmp_path, *QUICK, *backbone, f"method.name={method}", *head)
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize(
    "change", ["data.size=20", "data.mean=[0.5]", "data.std=[2]", "data.interpolation=bicubic"]
)
def test_a_backbone_is_reused_only_with_its_own_preprocessing(pretrained, tmp_path, change):
    command = (tmp_path, f"pretrain.reuse={pretrained}", "train.steps=0", change)
    advice = shlex.split(refusal(*command).partition("Add ")[2])
    assert tiny_run(*command, *advice)["accuracy"] == evaluate(pretrained)["accuracy"]


def test_a_runs_weights_file_keeps_its_normalisation(pretrained, tmp_path):
    weights = f"model.weights={pretrained / 'model.safetensors'}"
    assert "data.mean=[0.92]" in refusal(tmp_path, *QUICK, weights, "data.mean=[0.1]")


def test_a_backbone_is_not_reused_by_other_code(tmp_path):
    net = shutil.copy(ROOT / "examples/strided.py", tmp_path / "net.py")
    command = (f"model.backbone={net}:strided", "model.options=None", "train.steps=0")
    first = tiny_run(tmp_path / "first", *command)
    command += (f"pretrain.reuse={tmp_path / 'first'}",)
    assert tiny_run(tmp_path / "same", *command)["accuracy"] == first["accuracy"]
    net.write_text(net.read_text().replace("ReLU", "Tanh"))
    assert "with other code" in refusal(tmp_path / "edited", *command)


def test_training_refuses_an_old_set_whose_test_class_is_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("dist_msml.data.writer._check_no_copies", lambda classes: None)
    test = {"5": resaved(photos(0))} | {str(label): photos(label) for label in range(6, 10)}
    write_arrays(tmp_path / "set", {"train": {str(label): photos(label) for label in range(5)}, "test": test})
    as_version_1(tmp_path / "set")
    assert "trained on 1 of the test classes" in refusal(
        tmp_path / "run", f"data.path={tmp_path / 'set'}", "pretrain.epochs=0"
    )


def test_the_cosine_baseline_gets_the_methods_transforms(pretrained):
    transforms = ("method.feature_power=0.3", "method.centre=true")
    plain, ours, cosine = (
        evaluate(pretrained, *keys) for keys in ((), transforms, ("method.name=protonet", *transforms))
    )
    assert ours["cosine_baseline"]["accuracy"] == pytest.approx(cosine["accuracy"])
    assert ours["cosine_baseline"]["accuracy"] != plain["cosine_baseline"]["accuracy"]


def test_a_result_is_not_kept_when_the_reused_backbone_has_changed(pretrained, tmp_path):
    source = shutil.copytree(pretrained, tmp_path / "source")
    command = (tmp_path / "run", f"pretrain.reuse={source}", "train.steps=0")
    results = tiny_run(*command)
    shutil.rmtree(source)
    assert tiny_run(*command) == results
    tiny_run(source, "train.steps=0", "seed=1")
    assert "from another backbone" in refusal(*command)
    (tmp_path / "run/checkpoint.safetensors").unlink()
    assert "from another backbone" in refusal(*command)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 1}\nseed: 2\ntrain: {lr: 0.1}", "`train` stands on lines 1 and 3"),
        ("train:\n  steps: 1\n  steps: 2", "`steps` stands on lines 2 and 3"),
        ("train: {steps: 1}\ntrain.steps: 2", r"sets train\.steps twice"),
    ],
)
def test_a_key_that_stands_twice_is_refused(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings(tmp_path / "mine.yaml")


def test_a_users_own_config_in_the_run_folder_survives(pretrained, tmp_path):
    copied = (pretrained / "config.yaml").read_text()
    for text in ("extends: demo\n", copied + "# my notes\n", "a: ["):
        (tmp_path / "config.yaml").write_text(text)
        assert "a file of your own" in refusal(tmp_path, "train.steps=0")
        assert (tmp_path / "config.yaml").read_text() == text
    (tmp_path / "config.yaml").write_text(copied)  # as a job leaves it that dies at once
    assert tiny_run(tmp_path, "train.steps=0")["episodes"] == 20


def test_numbers_with_exponents_are_numbers_everywhere(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: {options: {eps: 1e-5, sizes: [2E3, x1e5]}}\nname: '1e5'")
    settings = load_settings(tmp_path / "mine.yaml", ["method.options.rate=-3e-2", "run.dir=1e-4"])
    assert settings.model.options == {"eps": 1e-5, "sizes": [2000, "x1e5"]}
    assert (settings.method.options, settings.name, settings.run.dir) == ({"rate": -0.03}, "1e5", "1e-4")


def test_options_are_cleared_as_the_message_advises():
    with pytest.raises(UserError, match=r"model\.options=None"):
        tiny_settings("model.options=5")
    assert tiny_settings("model.options=None").model.options == {}
    assert tiny_settings("model.options=None", "model.options.hidden=4").model.options == {"hidden": 4}


@pytest.mark.parametrize(
    "asked",
    [
        ("episode.queries=15", "train.queries=None"),
        ("episode.queries=15", "train.queries=9"),
        ("episode.shots=5",),
        ("episode.ways=9", "train.ways=8"),
    ],
)
def test_the_advice_on_episodes_works_at_the_first_try(tmp_path, asked):
    splits = pictures(6, 5, 7, count=6)
    splits["train"]["tr0"], splits["val"]["va0"] = splits["train"]["tr0"][:4], splits["val"]["va0"][:3]
    write_arrays(tmp_path / "data", splits)
    command = (
        tmp_path / "run",
        f"data.path={tmp_path / 'data'}",
        "pretrain.epochs=0",
        "train.steps=1",
        "episode.queries=2",
        *asked,
    )
    advice = re.findall(r"[\w.]+=\d+", refusal(*command))
    assert tiny_run(*command, *advice)["episodes"] == 20


def test_a_failed_write_names_its_file(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space left.*results\.json'"):
        write_text(tmp_path / "results.json", "x")


def test_a_world_size_without_a_launcher_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "unset WORLD_SIZE" in refusal(tmp_path, *QUICK)


@pytest.mark.parametrize("rotations", [1, 4])
def test_photos_get_colour_and_pixels_without_a_recipe(tmp_path, rotations):
    colours = np.random.default_rng(0).integers(100, 156, (15, 1, 1, 1, 2))
    noise = np.random.default_rng(1).integers(0, 3, (15, 4, 8, 8, 3))
    green = (128 - 0.299 * colours[..., :1] - 0.114 * colours[..., 1:]) / 0.587  # all the same in grey
    images = (np.concatenate([colours[..., :1], green, colours[..., 1:]], -1) + noise).astype(np.uint8)
    splits = {
        s: {f"{s}{i}": images[5 * n + i] for i in range(5)} for n, s in enumerate(("train", "val", "test"))
    }
    write_arrays(tmp_path / "data", splits, rotations=rotations)
    words = [word for word in TINY if not word.startswith("data.size")]
    main(["train", *words, *QUICK, f"data.path={tmp_path / 'data'}", f"run.dir={tmp_path / 'run'}"])
    data = RunFolder(tmp_path / "run").settings().data
    assert (data.size, data.channels) == (84, 3)
    assert json.loads((tmp_path / "run/results.json").read_text())["accuracy"] > (
        90 if rotations == 1 else 50
    )
