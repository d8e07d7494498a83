"""`fit`, `predict` and `export` as users call them, on generated glyphs and tiny backbones."""

import csv
import io
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import dist_msml
from dist_msml import cli
from dist_msml.data.dataset import open_dataset
from dist_msml.models.backbone import Backbone
from tests.support import ROOT, run_command, tiny_run

NAMES = ["a", "b", "<script>c", "=d"]
RUNTIME = ROOT / ".venv/onnxruntime/bin/python"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """photos/ has 6 images of each class but the last, which is in more/. new/ has 4 of each."""
    root, dataset = tmp_path_factory.mktemp("fit"), open_dataset("synthetic")
    files = dataset.files("test")
    for name, entry in zip(NAMES, dataset.stored_classes("test"), strict=False):
        contents = [next(files)[1] for _ in range(entry.count)]
        for at, content in enumerate(contents[:10]):
            folder = root / ("new" if at >= 6 else "more" if name == "=d" else "photos") / name
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{at}.png").write_bytes(content)
    tiny_run(
        root / "run",
        "model.options.width=32",
        "pretrain.batch=50",
        "pretrain.epochs=3",
        "train.steps=0",
        "method.centre=true",
    )
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit", img_size=64).state_dict(), root / "vit.safetensors")
    return root


@pytest.fixture(autouse=True)
def _inside(root, monkeypatch):
    monkeypatch.chdir(root)


@pytest.fixture
def command(capsys):
    def output(*words):
        capsys.readouterr()
        cli.main([str(word) for word in words])
        return capsys.readouterr().out

    return output


@pytest.fixture
def out(tmp_path):
    return tmp_path / "glyphs.safetensors"


VIT = ("--from", "test_vit", "model.weights=vit.safetensors", "data.size=64")


def new(root):
    return sorted((root / "new").rglob("*.png"))


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_fit_prints_its_estimate_and_predict_uses_the_file(command, out):
    found = json.loads(command("fit", "photos", "--out", out, "--from", "run"))
    assert found["interval"][0] <= found["accuracy"] <= found["interval"][1]
    assert found["balanced_accuracy"] == pytest.approx(np.mean(list(found["recall"].values())), abs=0.01)
    assert set(found["recall"]) == set(NAMES[:3])
    assert dist_msml.Classifier.load(out).estimate == found
    rows = table(command("predict", out, "new/a", "new/b", "--all"))
    assert sum(row["label"] == row["path"].split("/")[1] for row in rows) >= 7
    for row in rows:
        assert sum(float(row[name]) for name in NAMES[:3]) == pytest.approx(1, abs=1e-3)
        assert row[row["label"]] == row["probability"]


def test_an_image_of_no_known_class_gets_no_label(command, out, tmp_path):
    classifier = dist_msml.fit_classifier("photos", start="run", out=out)
    rows = table(command("predict", out, "new", "--unknown"))
    empty = {
        name: np.mean([not r["label"] for r in rows if r["path"].split("/")[1] == name]) for name in NAMES
    }
    assert empty["=d"] >= 0.5 > np.mean([empty[name] for name in NAMES[:3]])
    labels = [label for label, _ in classifier.predict([row["path"] for row in rows], unknown=True)]
    assert labels == [row["label"] or None for row in rows]
    with pytest.raises(SystemExit, match="only a classifier that `dist-msml fit` made"):
        command("predict", "run", "--support", "photos", "new", "--unknown")
    dist_msml.fit_classifier(["new/a/6.png", "new/b/6.png"], [0, 1], start="run", out=out)
    with pytest.raises(SystemExit, match="too few images to hold out"):
        command("predict", out, "new", "--unknown")


@pytest.mark.parametrize("start", [("--from", "run"), VIT])
def test_growing_equals_fitting_everything_and_embeds_each_image_once(
    command, out, root, tmp_path, monkeypatch, start
):
    everything = shutil.copytree("more", shutil.copytree("photos", tmp_path / "all"), dirs_exist_ok=True)
    command("fit", everything, "--out", tmp_path / "whole.safetensors", *start)
    command("fit", shutil.copytree("photos", tmp_path / "old"), "--out", out, *start)
    shutil.rmtree(tmp_path / "old")
    sizes, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda own, x, *how: sizes.append(len(x)) or forward(own, x, *how)
    )
    for source in ("more", everything):
        assert json.loads(command("fit", source, "--from", out))["images"] == 24
    assert sum(size for size in sizes if size > 1) == 6
    grown, whole = (dist_msml.Classifier.load(path) for path in (out, tmp_path / "whole.safetensors"))
    order = [grown.classes.index(name) for name in whole.classes]
    assert grown.estimate["recall"] == whole.estimate["recall"]
    np.testing.assert_allclose(
        grown.probabilities(new(root))[:, order], whole.probabilities(new(root)), atol=1e-3
    )


def test_a_corrected_label_and_another_spelling_join_the_earlier_classes(out):
    dist_msml.fit_classifier("photos", start="run", out=out)
    grown = dist_msml.fit_classifier(
        {"b": ["photos/a/0.png"] * 2, " a ": ["new/a/6.png", "new/a/7.png"]}, start=out
    )
    assert dict(zip(grown.classes, grown.shots, strict=True)) == {"a": 7, "b": 7, "<script>c": 6}


@pytest.mark.parametrize("method", ["msml", "metasgd", "frn"])
def test_any_run_or_adapted_classifier_is_a_start(tmp_path, out, method):
    norm = "support" if method == "metasgd" else "frozen"
    tiny_run(
        tmp_path / "run", f"method.name={method}", f"model.norm={norm}", "pretrain.epochs=0", "train.steps=1"
    )
    dist_msml.load(tmp_path / "run").adapt("photos").save(out)
    for start, shots in (tmp_path / "run", [4] * 4), (out, [4, 10, 10, 10]):
        classifier = dist_msml.fit_classifier("new", start=start, out=tmp_path / "new.safetensors")
        assert sorted(classifier.shots) == shots
        loaded = dist_msml.Classifier.load(tmp_path / "new.safetensors")
        np.testing.assert_allclose(
            loaded.probabilities("new/a/6.png"), classifier.probabilities("new/a/6.png"), atol=1e-5
        )


def test_a_picture_saved_again_is_a_near_duplicate(root):
    def saved_again(path):
        Image.open(path).resize((60, 60)).save(buffer := io.BytesIO(), "JPEG", quality=80)
        return Image.open(buffer)

    classes = {name: sorted((root / "photos" / name).iterdir()) for name in NAMES[:3]}
    doubled = {name: [*paths, *map(saved_again, paths)] for name, paths in classes.items()}
    once, twice = (dist_msml.fit_classifier(photos, start="run").estimate for photos in (classes, doubled))
    assert twice["images"] == 36
    assert twice["distinct_images"] <= once["distinct_images"]


def test_the_page_shows_a_wrong_label_and_keeps_names_as_text(tmp_path, out):
    photos = shutil.copytree("new", shutil.copytree("photos", tmp_path / "photos"), dirs_exist_ok=True)
    shutil.move(photos / "a/0.png", photos / "b" / '"><b>x.png')
    dist_msml.fit_classifier(photos, start="run", out=out)
    page, tags, texts = HTMLParser(), [], []
    page.handle_starttag, page.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    page.feed(out.with_suffix(".html").read_text().partition("Other misjudged")[0])
    assert next(own["alt"] for tag, own in tags if tag == "img") == str(photos / "b" / '"><b>x.png')
    page.feed(out.with_suffix(".html").read_text())
    assert "<script>c" in texts
    assert "script" not in dict(tags)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["more"], "at least 2 classes"),
        (["photos", "method.steps=3"], "has no use for this"),
        (["photos", "new"], "is no KEY=VALUE"),
        (["photos", "--out", "vit.safetensors"], "is not a saved classifier"),
        (["photos", "--out", "page.html"], "call it page.safetensors"),
        (["photos", "--from", "vit.safetensors"], "was not written by dist-msml"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(command, out, words, message):
    with pytest.raises(SystemExit, match=message):
        command("fit", "--out", out, "--from", "run", *words)
    assert not list(out.parent.iterdir())


def test_the_users_own_files_are_kept_and_every_unreadable_image_is_named(command, out, tmp_path):
    photos = shutil.copytree("photos", tmp_path / "photos")
    for name in "ab":
        (photos / name / "broken.png").write_bytes(b"nothing")
    with pytest.raises(SystemExit, match=r"a/broken.png .*\n.*b/broken.png"):
        command("fit", photos, "--out", out, "--from", "run")
    (own := out.with_suffix(".html")).write_text("mine")
    with pytest.raises(SystemExit, match="choose another --out"):
        command("fit", "photos", "--out", out, "--from", "run")
    command("fit", "photos", "--out", tmp_path / "other.safetensors", "--from", "run")
    with pytest.raises(SystemExit, match="not from an earlier export"):
        command("export", tmp_path / "other.safetensors", "--onnx", own)
    assert own.read_text() == "mine"


@pytest.mark.parametrize("start", [("--from", "run", "model.mirror=true"), VIT])
def test_onnxruntime_gives_the_same_probabilities(command, out, root, tmp_path, start):
    command("fit", "photos", "--out", out, *start)
    command("export", out, "--onnx", exported := tmp_path / "glyphs.onnx")
    onnx.checker.check_model(exported)
    assert str(ROOT).encode() not in exported.read_bytes()
    if not RUNTIME.exists():
        pytest.skip("there is no onnxruntime: run .ci/install-onnxruntime")
    Image.open("new/a/6.png").convert("RGB").resize((900, 700)).save(large := tmp_path / "large.jpg")
    paths, classifier = [*new(root), large], dist_msml.Classifier.load(out)
    done = run_command([RUNTIME, ROOT / "examples/run_onnx.py", exported, *paths])
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    found = [[row["probabilities"][name] for name in classifier.classes] for row in rows]
    np.testing.assert_allclose(found, classifier.probabilities(paths), atol=1e-4, rtol=0)
    assert [row["known"] for row in rows] == [
        bool(label) for label, _ in classifier.predict(paths, unknown=True)
    ]


def test_images_that_the_backbone_was_trained_on_are_not_scored(out):
    dataset = open_dataset("synthetic")
    files, entries = dataset.files("train"), dataset.stored_classes("train")[:2]
    own = {c.name: [Image.open(io.BytesIO(next(files)[1])) for _ in range(c.count)] for c in entries}
    first = dist_msml.fit_classifier(own, start="run", out=out).estimate
    assert first["accuracy"] is None
    assert "backbone was trained on" in first["note"]
    recall = dist_msml.fit_classifier("photos", start=out).estimate["recall"]
    assert [name for name, value in recall.items() if value is None] == list(own)


def test_a_class_of_one_picture_and_its_copies_gives_no_estimate(out):
    one = {name: Image.open(f"photos/{name}/0.png").convert("L") for name in NAMES[:3]}
    flipped = {name: [image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)] for name, image in one.items()}
    assert (
        dist_msml.fit_classifier(flipped, start="run", settings="model.mirror=true").estimate["accuracy"]
        is None
    )
    dist_msml.load("run").adapt(one).save(out)
    again = dist_msml.fit_classifier(one, start=out)
    assert (again.shots, again.estimate["accuracy"]) == ([1, 1, 1], None)


def test_a_class_grows_under_its_name_with_or_without_outer_folders(out, capsys):
    names = ["fruit/apple", "fruit/pear", "tree/pear"]
    dist_msml.fit_classifier([f"photos/a/{at}.png" for at in range(3)], names, start="run", out=out)
    grown = dist_msml.fit_classifier({"apple": ["new/a/6.png"], "plum": ["new/b/6.png"]}, start=out)
    assert dict(zip(grown.classes, grown.shots, strict=True)) == dict.fromkeys([*names, "plum"], 1) | {
        names[0]: 2
    }
    assert "New classes: plum" in capsys.readouterr().err
    with pytest.raises(dist_msml.UserError, match="any of the earlier classes fruit/pear, tree/pear"):
        dist_msml.fit_classifier({"pear": ["new/a/6.png"]}, start=out)


def test_one_picture_under_two_labels_is_named(capsys):
    image = np.asarray(Image.open("photos/a/0.png"))
    dist_msml.fit_classifier([image, "photos/b/0.png", image], ["a", "b", "b"], start="run")
    assert "several labels: image 0 of class a, image 1 of class b" in capsys.readouterr().err
