import csv
import hashlib
import pickle
from dataclasses import replace

import numpy as np
import pytest

from dist_msml.importers.benchmarks import BENCHMARKS, by_name, cifar_fs, mini_imagenet
from tests.data import layouts
from tests.data.layouts import all_rows, encoded, members, pictures, plain_classes, put, put_tar, sizes

CIFAR = sorted(f"{cifar_fs.TRAIN} {cifar_fs.VAL} {cifar_fs.TEST}".split())


def counts(dataset):
    return [len(dataset.classes(split)) for split in dataset.splits]


def named(names, images=1):
    return dict(zip(names, plain_classes(len(names), images).values(), strict=True))


def test_each_benchmark_has_the_name_that_finds_it():
    assert tuple(by_name(name).name for name in BENCHMARKS) == BENCHMARKS


@pytest.mark.parametrize("name", ["cifar-fs", "fc100", "mini-imagenet"])
def test_the_splits_are_the_published_lists(name, real_data):
    def listed(split):
        if name != "mini-imagenet":
            return (real_data / f"cifar-100/{name}/{split}.txt").read_text().split()
        return {
            row["label"] for row in csv.DictReader((real_data / f"{name}/{split}.csv").read_text().split())
        }

    published = {(None, c): (split, c) for split in ("train", "val", "test") for c in listed(split)}
    assert by_name(name).place(list(published)) == published and by_name(name).fits(list(published.values()))


def test_a_copy_split_by_image_gets_the_published_split(tmp_path, prepare, refused):
    classes = named(CIFAR, 2)
    parts = {
        split: {c: x[i : i + 1] for c, x in classes.items()} for i, split in enumerate(("train", "test"))
    }
    source = layouts.split_folders(tmp_path / "s", parts)
    dataset = prepare(source, "--benchmark", "fc100")
    assert counts(dataset) == [60, 20, 20] and set(sizes(dataset).values()) == {2}
    assert {"baby", "whale"} <= members(dataset)["test"] and "Prepared fc100" in dataset.printed
    assert "not a copy of cub" in refused(source, "--benchmark", "cub")
    (source / "test/apple").rename(source / "test/quince")
    assert "1 others: 'quince'" in refused(source, "--benchmark", "cifar-fs")
    assert "63 / 16 / 20 of them" in refused(source / "train", "--ignore", "apple", "--benchmark", "cifar-fs")


def test_a_copy_is_named_as_a_benchmark_only_under_its_split(tmp_path, prepare):
    lists = {"train": mini_imagenet.TRAIN, "val": mini_imagenet.VAL, "test": mini_imagenet.TEST}
    classes = named(" ".join(lists.values()).split())
    splits = {split: {c: classes[c] for c in names.split()} for split, names in lists.items()}
    source = layouts.cache_pickles(tmp_path / "mine", splits)
    assert "Prepared mini-imagenet" in prepare(source).printed
    assert "Prepared mine" in prepare(source, "--split-by-class").printed


def test_cifar_downloads_by_name(server, monkeypatch, tmp_path, prepare, refused):
    planes = np.random.default_rng(0).integers(0, 256, (2, 100, 3, 32, 32), np.uint8)
    files = {
        part: {b"data": planes[i].reshape(100, -1), b"fine_labels": list(range(100))}
        for i, part in enumerate(("train", "test"))
    }
    files["meta"] = {b"fine_label_names": [name.encode() for name in CIFAR]}
    tar = put_tar(
        server.root / "c.tar", [(f"cifar-100-python/{k}", pickle.dumps(v, 2)) for k, v in files.items()]
    )
    address = {f"{server.url}/c.tar": hashlib.md5(tar.read_bytes()).hexdigest()}
    monkeypatch.setattr(cifar_fs, "BENCHMARK", replace(cifar_fs.BENCHMARK, files=address))
    monkeypatch.chdir(tmp_path)
    dataset = prepare("cifar-fs")
    assert counts(dataset) == [64, 16, 20] and "Krizhevsky" in dataset.printed
    expected = planes[:, [CIFAR.index(name) for name in cifar_fs.TEST.split()]].transpose(0, 1, 3, 4, 2)
    assert {x.tobytes() for x in all_rows(dataset, "test", 32)} == {
        x.tobytes() for xs in expected for x in xs
    }
    assert "--benchmark cub" in refused("cub")


def test_cub_as_it_is_distributed(tmp_path, prepare):
    names = [f"{n:03}.Bird_{n}" for n in range(1, 201)]
    source = layouts.class_folders(tmp_path / "CUB_200_2011/images", named(names)).parent
    put(source / "images.txt", "".join(f"{n} {name}/0.png\n" for n, name in enumerate(names)))
    put(source / "train_test_split.txt", "".join(f"{n} {n % 2}\n" for n in range(200)))
    expected = {"train": set(names[::2]), "val": set(names[1::4]), "test": set(names[3::4])}
    assert members(prepare(source, "--benchmark", "cub")) == expected


def tiered_files(root, splits, form):
    root.mkdir()
    for split, classes in splits.items():
        images = np.concatenate(list(classes.values()))
        labels = [n for n, x in enumerate(classes.values()) for _ in x]
        if form == "npz":
            np.savez(root / f"{split}_images.npz", images=images[..., ::-1])
            content = {"labels": labels}
        else:
            files = [np.frombuffer(encoded(image), np.uint8)[:, None] for image in images]
            put(root / f"{split}_images_png.pkl", pickle.dumps(files, 2))
            content = {"label_specific": np.array(labels), "label_specific_str": list(classes)}
        put(root / f"{split}_labels.pkl", pickle.dumps(content, 2))
    return root


@pytest.mark.parametrize("form", ["npz", "png"])
def test_tiered_imagenets_files_give_the_right_colours(form, tmp_path, prepare, refused):
    source = tiered_files(tmp_path / "s", pictures(), form)
    plain = prepare(layouts.split_folders(tmp_path / "plain", pictures()))
    assert prepare(source, "--separate-labels").data_hash == plain.data_hash
    assert "4 / 2 / 3 of them" in refused(source, "--benchmark", "tiered-imagenet")
    (source / "val_labels.pkl").unlink()
    assert "<split>_labels.pkl" in refused(source)


def test_tiered_imagenets_labels_start_again_in_each_split(tmp_path, prepare):
    source = tiered_files(tmp_path / "s", pictures(351, 97, 160, count=1), "npz")
    assert counts(prepare(source, "--benchmark", "tiered-imagenet")) == [351, 97, 160]
