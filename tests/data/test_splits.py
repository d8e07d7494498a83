import csv
import hashlib
import zipfile

import numpy as np
import pytest

from dist_msml.data.blobs import Blob
from dist_msml.importers.lists import ImageIndex, read_tables
from dist_msml.importers.reading import Reading
from dist_msml.importers.splits import FRACTIONS, split_sizes
from dist_msml.importers.tables import find_table
from tests.data import layouts
from tests.data.layouts import encoded, members, pictures, plain_classes, put


def test_split_sizes():
    assert list(split_sizes(100, FRACTIONS).values()) == [64, 16, 20]
    for count in range(6, 300):
        sizes = split_sizes(count, FRACTIONS)
        assert sum(sizes.values()) == count
        assert min(sizes.values()) >= (5 if count >= 15 else count // 3)


def test_the_split_follows_the_seed_and_not_the_layout(tmp_path, prepare):
    classes = plain_classes(16)
    source = layouts.class_folders(tmp_path / "folders", classes)
    dataset = prepare(source)
    assert [len(dataset.classes(split)) for split in dataset.splits] == [6, 5, 5]
    assert set().union(*members(dataset).values()) == set(classes)
    assert prepare(layouts.web_shards(tmp_path / "shards", {"all": classes})).data_hash == dataset.data_hash
    assert members(prepare(source, "--seed", 1)) != members(dataset)


def test_folders_of_one_name_stay_in_one_split(tmp_path, prepare):
    images = plain_classes(32).values()
    classes = {f"batch{i % 2}/kind{i // 2}/images": x for i, x in enumerate(images)}
    splits = members(prepare(layouts.class_folders(tmp_path / "source", classes)))
    kinds = [{name.split("/")[1] for name in names} for names in splits.values()]
    assert sum(map(len, kinds)) == 16
    assert [len(names) for names in splits.values()] == [20, 6, 6]


def test_few_classes(tmp_path, prepare, refused):
    assert "episode.ways=3" in prepare(layouts.class_folders(tmp_path / "ten", plain_classes(10))).printed
    source = layouts.class_folders(tmp_path / "five", plain_classes(5))
    assert "found 5 classes" in refused(source)
    assert prepare(source, "--fractions", 0, 0, 1).splits == ["test"]


def test_the_users_own_lists(tmp_path, prepare, refused):
    source = layouts.class_folders(tmp_path / "source", plain_classes(7))
    val = put(tmp_path / "a.csv", "\ufeffClass;note\r\ntr0;x\r\n;\r\ntr1;y\r\n")
    test = put(tmp_path / "b.txt", "tr2\ntr3\n\n")
    options = ["--val-classes", val, "--test-classes", test]
    expected = {"train": {"tr4", "tr5", "tr6"}, "val": {"tr0", "tr1"}, "test": {"tr2", "tr3"}}
    assert members(prepare(source, *options)) == expected
    partial = prepare(source, *options, "--train-classes", put(tmp_path / "c.txt", "tr4\ntr5"))
    assert "no list names them (1): tr6" in partial.printed
    put(test, "tr1\ntr2")
    assert "'tr1' is listed for two splits" in refused(source, *options)
    put(test, "tr2\nzebra")
    assert "does not have: 'zebra'" in refused(source, *options)


def inverted_folders(root, splits):
    return layouts.class_folders(root, {f"{c}/{s}": x for s, cs in splits.items() for c, x in cs.items()})


@pytest.mark.parametrize(
    "layout", [layouts.split_folders, inverted_folders, layouts.parquet, layouts.web_shards]
)
def test_splits_that_share_classes_are_refused(layout, tmp_path, prepare, refused):
    classes = plain_classes(6, images=4)
    by_image = {
        "train": {c: x[:3] for c, x in classes.items()},
        "test": {c: x[3:] for c, x in classes.items()},
    }
    source = layout(tmp_path / "source", by_image)
    message = refused(source)
    assert "share 6 of its 6 classes" in message and "--split-by-class" in message
    plain = prepare(layouts.class_folders(tmp_path / "plain", classes))
    assert prepare(source, "--split-by-class").data_hash == plain.data_hash


def test_labels_that_start_again_in_each_split(tmp_path, prepare):
    splits = {split: {c[2:]: x for c, x in classes.items()} for split, classes in pictures().items()}
    dataset = prepare(layouts.split_folders(tmp_path / "source", splits), "--separate-labels")
    assert members(dataset)["val"] == {"val/0", "val/1"}


def test_a_class_copied_under_another_name_is_refused(tmp_path, refused):
    splits = pictures()
    splits["test"]["copy"] = splits["train"]["tr1"][::-1]
    assert "'copy' and 'tr1' hold the same images" in refused(layouts.split_folders(tmp_path / "s", splits))


def test_an_image_in_two_splits_is_reported(tmp_path, prepare):
    splits = pictures()
    source = layouts.split_folders(tmp_path / "s", splits)
    put(source / "test/te0/twin.bmp", encoded(splits["train"]["tr1"][2], "BMP"))
    assert f"{source}/train/tr1/2.png = {source}/test/te0/twin.bmp" in prepare(source).printed


def test_a_missing_val_split_comes_from_train_and_never_from_test(tmp_path, prepare):
    splits = pictures(12, 0, 5)
    source = layouts.split_folders(tmp_path / "source", splits)
    found = members(prepare(source))
    assert found["test"] == set(splits["test"]) and found["train"] | found["val"] == set(splits["train"])
    assert len(found["val"]) == 5
    assert prepare(source, "--fractions", 1, 0, 1).splits == ["train", "test"]


def test_real_omniglot_has_the_vinyals_split(real_data, prepare, two_workers):
    folder = real_data / "omniglot"
    dataset = prepare(folder / "images_background.zip", folder / "images_evaluation.zip")
    assert [len(dataset.classes(split)) for split in dataset.splits] == [4 * 1028, 4 * 172, 4 * 423]
    assert members(dataset) == {
        s: set((folder / f"splits/{s}.txt").read_text().split()) for s in dataset.splits
    }
    classes = [c for split in dataset.splits for c in dataset.classes(split)]
    assert {c.count for c in classes} == {20} and len({c.hash for c in classes}) == 4 * 1623
    assert dataset.data_hash == "6f382a260befae09f7434de8c7a5483d55d468c1c0b516968460820867bb1f09"
    drawing = dataset.decoded("val", size=28, channels=1).read(np.array([0]))
    assert np.median(drawing) == 255 and len(np.unique(drawing)) > 20  # Black on white, and smoothed.


def test_omniglot_as_folders_equals_its_zip(real_data, tmp_path, prepare):
    with zipfile.ZipFile(real_data / "omniglot/images_background.zip") as whole:
        names = [n for n in whole.namelist() if "character01/" in n and ("Hebrew" in n or "Greek" in n)]
        whole.extractall(tmp_path / "folders", names)
        with zipfile.ZipFile(tmp_path / "part.zip", "w") as part:
            for name in names:
                part.writestr(name, whole.read(name))
    dataset = prepare(tmp_path / "folders")
    assert "2 of Omniglot's 1,623" in dataset.printed and len(dataset.classes("val")) == 4
    assert prepare(tmp_path / "part.zip").data_hash == dataset.data_hash
    assert prepare(tmp_path / "part.zip", tmp_path / "folders").data_hash == dataset.data_hash


def test_real_mini_imagenet_lists_give_the_published_split(real_data):
    lists = {split: real_data / "mini-imagenet" / f"{split}.csv" for split in ("train", "val", "test")}
    files = [row["filename"] for path in lists.values() for row in csv.DictReader(path.read_text().split())]
    index = ImageIndex({("images",): [Blob(file, file) for file in files]})
    tables = [find_table(Blob(str(p), str(p)), split, index.is_image, None) for split, p in lists.items()]
    classes = read_tables(tables, index, Reading()).classes.values()
    assert all(len(c.images) == 600 and all(b.name.startswith(c.name) for b in c.images) for c in classes)
    names = {split: sorted(c.name for c in classes if c.split == split) for split in lists}
    pins = {s: (len(n), n[0], hashlib.sha256(" ".join(n).encode()).hexdigest()[:8]) for s, n in names.items()}
    assert pins == {
        "train": (64, "n01532829", "be048a0d"),
        "val": (16, "n01855672", "5124b4fd"),
        "test": (20, "n01930112", "460d8d79"),
    }


def test_a_split_folder_with_an_unusual_name_makes_no_second_class(tmp_path, prepare, refused):
    splits = {"train": plain_classes(6), "holdout": pictures(6, seed=1)["train"]}
    source = layouts.split_folders(tmp_path / "source", splits)
    assert "--class-level 2" in refused(source)
    assert set().union(*members(prepare(source, "--class-level", 2)).values()) == set(splits["train"])


def test_base_and_novel_are_splits_and_an_unknown_name_is_refused(tmp_path, prepare, refused):
    splits = pictures()
    named = {"base": splits["train"], "val": splits["val"], "novel": splits["test"]}
    source = layouts.split_folders(tmp_path / "source", named)
    assert members(prepare(source)) == {split: set(classes) for split, classes in splits.items()}
    assert "--split-by-class" in refused(source, "--fractions", 0, 0, 1)
    unknown = {"train": splits["train"], "holdout": splits["test"]}
    assert "'holdout' is not" in refused(layouts.split_folders(tmp_path / "unknown", unknown))
