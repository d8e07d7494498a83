import csv
import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import dist_msml
from dist_msml import Classifier, UserError
from dist_msml.core.spreadsheet import label_cell, path_cell
from dist_msml.data.augment import Transform
from dist_msml.data.images import load_image
from dist_msml.data.tasks import Tasks
from dist_msml.inference import balanced
from dist_msml.predict import main
from dist_msml.runs.trained import load_trained
from tests.support import run_command

PLUGINS = Path(__file__).parent / "plugins.py"
METASGD = ("method.name=metasgd", "method.steps=1", "method.stages=null", "method.stage_weights=null")
RUNS = {
    "frozen": (),
    "batch": ("model.norm=batch", "method.head_start=learned"),
    "metasgd": (*METASGD, "model.norm=batch"),
    "own-features": (f"method.name={PLUGINS}:CentredOnQueries",),
    "own-images": (f"method.name={PLUGINS}:WholeTask",),
}


def new_images(photos):
    return sorted((photos / "new").iterdir())


def command(capsys, *words):
    main([str(word) for word in words])
    return list(csv.reader(io.StringIO(capsys.readouterr().out)))


@pytest.mark.parametrize("kind", RUNS)
def test_a_prediction_stands_alone_and_survives_saving(kind, trained, photos, tmp_path):
    classifier = dist_msml.load(trained(*RUNS[kind])).adapt(photos / "support")
    images = new_images(photos)
    assert [p.label for p in classifier.predict(images)] == [path.name.split("-")[0] for path in images]
    together = classifier.probabilities(images)
    for place in (0, 5):
        np.testing.assert_allclose(classifier.probabilities(images[place])[0], together[place], rtol=1e-3)

    classifier.save(tmp_path / "c.safetensors")
    own = kind.startswith("own")
    if own:
        with pytest.raises(UserError, match=r"would run the code in .*plugins\.py"):
            Classifier.load(tmp_path / "c.safetensors")
    again = Classifier.load(tmp_path / "c.safetensors", trust_code=own)
    assert (again.classes, again.shots) == (["bars", "dots", "net"], [1, 3, 4])
    np.testing.assert_array_equal(again.probabilities(images), together)


@pytest.mark.parametrize("kind", ["frozen", "batch", "metasgd"])
def test_equal_shots_give_the_method_under_support_statistics(kind, trained, photos):
    folder = trained(*RUNS[kind])
    support = [photos / "support" / name / f"{index}.png" for name in ("dots", "net") for index in range(3)]
    learner = dist_msml.load(folder)
    learner.adapt(photos / "support")  # must leave no trace
    classifier = learner.adapt(support, np.repeat([7, 3], 3))

    run = load_trained(folder, [] if kind == "frozen" else ["model.norm=support"])
    pixels = np.stack([load_image(path, size=16, channels=1) for path in support + new_images(photos)])
    images = Transform(run.settings.data, torch.device("cpu"))(torch.from_numpy(pixels)[None])
    with torch.no_grad():
        logits = run.method(
            Tasks(images, torch.arange(2).repeat_interleave(3)[None], 2), [*run.method.stages]
        )
    assert classifier.classes == [7, 3]
    np.testing.assert_allclose(
        classifier.probabilities(new_images(photos)), logits[-1, 0].softmax(-1), rtol=1e-3
    )


def test_balanced_tasks_have_equal_shots_and_use_every_image():
    counts = np.array([3, 11, 4])
    for most, shots in ((None, 3), (7, 2), (1, 1)):
        rows = balanced.balanced_tasks(counts, most)
        assert rows.shape[1:] == (3, shots)
        assert set(rows.ravel()) == set(range(18))
        assert (np.repeat(range(3), counts)[rows] == np.arange(3)[:, None]).all()


def test_small_classes_are_found_as_often_as_big_ones(trained):
    torch.manual_seed(0)
    runner, counts = dist_msml.load(trained()).runner, np.tile([1, 20], 20)
    method = runner.method
    centres = torch.randn(40, 64)

    def noisy(repeats):
        means = centres.repeat_interleave(torch.as_tensor(repeats), dim=0)
        return means + 1.8 * torch.randn_like(means)

    support, query = noisy(counts), noisy(25)
    labels = torch.arange(40).repeat_interleave(torch.from_numpy(counts))
    with torch.no_grad():
        plain = method.from_features(support[None], labels[None], query[None], 40, [4])[0, 0]
        ours = balanced.BalancedTasks(runner, support, counts).logits(query)
    truth = torch.arange(40).repeat_interleave(25)
    hits = [(logits.argmax(-1) == truth).float().view(20, 2, 25) for logits in (plain, ours)]
    lead_of_big = [float(hit[:, 1].mean() - hit[:, 0].mean()) for hit in hits]
    assert lead_of_big[0] > 0.4
    assert abs(lead_of_big[1]) < 0.1


def test_files_pil_images_and_arrays_agree(trained, photos, tmp_path):
    classifier = dist_msml.load(trained()).adapt(
        {c.name: c.iterdir() for c in (photos / "support").iterdir()}
    )
    path = new_images(photos)[0]
    image, exif = Image.open(path), Image.Exif()
    exif[0x0112] = 6
    image.rotate(90).save(tmp_path / "turned.png", exif=exif)
    array = np.asarray(image)
    forms = [str(path), image, image.convert("RGBA"), image.convert("P"), Image.open(tmp_path / "turned.png")]
    forms += [array, array[..., None], array / 255, array.astype(np.uint16) * 257, torch.tensor(array)]
    expected = classifier.probabilities(path)
    np.testing.assert_allclose(classifier.probabilities(forms), expected.repeat(len(forms), 0), rtol=1e-4)
    assert classifier.probabilities(array).shape == (1, 3)
    assert classifier.probabilities(np.stack([array] * 2)).shape == (2, 3)
    assert classifier.predict([]) == []
    with pytest.raises(UserError, match=r"(?s)image 0 .*shape \(5, 32, 32\).*image 2 has values.*gone.png"):
        classifier.predict([np.zeros((5, 32, 32)), array, array - 200.0, tmp_path / "gone.png"])


def test_many_queries_keep_their_order(trained, photos):
    classifier = dist_msml.load(trained()).adapt(photos / "support")
    expected = classifier.probabilities(new_images(photos))
    classifier.head.chunk = 50
    np.testing.assert_allclose(
        classifier.probabilities(new_images(photos) * 130), np.tile(expected, (130, 1)), rtol=1e-4
    )


def test_the_command_prints_csv_and_saves(trained, photos, tmp_path, capsys):
    saved = tmp_path / "c.safetensors"
    rows = command(capsys, trained(), "--support", photos / "support", photos / "new", "--save", saved)
    assert rows[0] == ["path", "label", "probability"]
    assert [row[:2] for row in rows[1:]] == [[str(p), p.name.split("-")[0]] for p in new_images(photos)]
    assert all(1 / 3 < float(row[2]) <= 1 for row in rows[1:])
    assert command(capsys, saved, photos / "new", "device=cpu") == rows


def test_an_unreadable_image_is_named_and_the_others_are_kept(trained, photos, tmp_path, capsys):
    shutil.copytree(photos / "new", tmp_path / "new")
    (tmp_path / "new" / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    (tmp_path / "new" / "raw.dng").write_bytes(b"II*")
    with pytest.raises(SystemExit, match="1 of 10 images could not be read"):
        main([str(trained()), "--support", str(photos / "support"), str(tmp_path / "new")])
    output = capsys.readouterr()
    assert "cut.jpg" in output.err and "raw.dng" in output.err
    rows = list(csv.reader(io.StringIO(output.out)))[1:]
    assert [label for _, label, _ in rows] == ["bars"] * 3 + ["dots"] * 3 + ["net"] * 3


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("loose.png", "in no class's folder: loose.png"),
        ("empty/notes.txt", "no images in .*empty"),
        ("net/deeper/a.png", "which is the class"),
        ("net/bad.png", "bad.png is empty"),
    ],
)
def test_a_faulty_support_folder_is_refused(file, message, trained, photos, tmp_path):
    support = shutil.copytree(photos / "support", tmp_path / "support")
    (support / file).parent.mkdir(exist_ok=True)
    (support / file).touch()
    with pytest.raises(SystemExit, match=message):
        main([str(trained()), "--support", str(support), str(photos / "new")])


def test_other_mistakes_are_named_and_nothing_is_overwritten(trained, photos):
    model = trained() / "model.safetensors"
    before, usual = model.read_bytes(), ["--support", photos / "support", photos / "new"]
    for words, message in (
        ([trained(), photos / "new"], "--support DIR"),
        ([trained(), *usual, "gone.jpg"], "no file or folder gone.jpg"),
        ([trained(), *usual, "--save", model], "is not a saved classifier"),
        ([model, photos / "new"], "is not a saved classifier"),
        (["runs/gone", *usual], "no run folder runs/gone"),
        (["demo", *usual], "no pretrained weights"),
        (["dino2", *usual], "no recipe .*dinov2"),
    ):
        with pytest.raises(SystemExit, match=message):
            main([str(word) for word in words])
    assert model.read_bytes() == before
    with pytest.raises(UserError, match="at least 2 classes"):
        dist_msml.load(trained()).adapt(new_images(photos), ["one"] * 9)


def test_a_backbone_alone_predicts(photos, tmp_path, capsys):
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "w.safetensors")
    usual = ["--support", photos / "support", photos / "new", f"model.weights={tmp_path / 'w.safetensors'}"]
    rows = command(capsys, "test_vit", *usual)
    assert [row[1] for row in rows[1:]] == [path.name.split("-")[0] for path in new_images(photos)]
    assert command(capsys, "dinov2", *usual, "model.backbone=test_vit", "data.size=160") == rows


def test_cells_are_never_formulas_and_otherwise_unchanged():
    for text in ("=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", " =A1"):
        assert (label_cell(text), path_cell(text)) == (f"'{text}", f"./{text}")
    for text in ("cat", "o'clock", 'a, "b"', "猫", "a-b=c", "/tmp/-x.png"):
        assert label_cell(text) == path_cell(text) == text
    assert label_cell("-1") == "-1"


def test_help_imports_no_torch():
    code = "import sys, dist_msml.predict, dist_msml.report, dist_msml.reporting.table; "
    run_command([sys.executable, "-c", code + "assert 'torch' not in sys.modules"])
