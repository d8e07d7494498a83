"""Sources that could be misread: each is read rightly, or refused with options that do what they say."""

import json
import re
import shlex
import shutil

import pytest

from dist_msml.importers.found import sets_of
from tests.data import layouts
from tests.data.layouts import encoded, flat_images, members, plain_classes, put, put_tar, samples, sizes

ANIMALS = ["cat", "dog", "owl", "hen", "fox", "elk", "yak", "emu"]
PLACES = ["park", "beach", "home", "vet", "farm", "lake", "hill", "wood", "barn", "road"]
CLASSES = layouts.uneven_classes()
SIZES = {label: len(images) for label, images in CLASSES.items()}
OTHERS = layouts.uneven_classes(seed=1)


def folders(root, names):
    return layouts.class_folders(root, dict(zip(names, plain_classes(len(names), 1).values(), strict=True)))


def offered(message):
    """The options on each line of a message that lists readings."""
    return [shlex.split(options) for options in re.findall(r"(?m)^  (--.*?) (?:gives|takes) ", message)]


def counts(dataset):
    return [len(names) for names in members(dataset).values()]


@pytest.mark.parametrize("animals", [ANIMALS, ANIMALS[:4], [f"pet{n}" for n in range(8)]])
@pytest.mark.parametrize("places", [PLACES, PLACES[:3], [f"site{n:02}" for n in range(10)]])
def test_either_level_may_be_the_class(animals, places, tmp_path, prepare, refused):
    names = [f"{animal}/{place}" for animal in animals for place in places]
    source = folders(tmp_path / "s", names)
    for options, classes in zip(offered(refused(source)), (animals, places, names), strict=True):
        assert set(sizes(prepare(source, *options))) == set(classes)


@pytest.mark.parametrize(("outer", "count"), [([""], 4), (["north/", "south/"], 8)])
def test_a_few_classes_with_visits_of_their_own_stay_whole(outer, count, tmp_path, prepare):
    names = [f"{outer[n % len(outer)]}{a}/{p}{a}" for n, a in enumerate(ANIMALS[:count]) for p in PLACES[:4]]
    splits = members(prepare(folders(tmp_path / "s", names)))
    assert sum(len({name.split("/")[-2] for name in names}) for names in splits.values()) == count


def test_an_outer_folder_in_two_given_splits(tmp_path, prepare, refused):
    names = [f"{s}/{a}/{p}{a}" for s, p in (("train", "park"), ("test", "beach")) for a in ANIMALS]
    source = folders(tmp_path / "s", names)
    outer, _, each = offered(refused(source))
    assert sizes(prepare(source, *outer)) == dict.fromkeys(ANIMALS, 2)
    assert set(sizes(prepare(source, *each))) == set(names)


@pytest.mark.parametrize("given", [False, True])
def test_alphabets_of_numbered_characters_need_no_option(given, tmp_path, prepare):
    places = [("train/" if n < 5 else "test/") * given for n in range(8)]
    names = [f"{s}{a}/character{n:02}" for a in ("Greek", "Latin") for n, s in enumerate(places)]
    assert counts(prepare(folders(tmp_path / "s", names))) == ([5, 5, 6] if given else [6, 5, 5])


def test_sizes_other_than_those_asked_for_are_explained(tmp_path, prepare):
    source = folders(tmp_path / "s", [f"{a}/{p}{a}" for a in ANIMALS[:3] for p in PLACES])
    dataset = prepare(source, "--fractions", 0.8, 0.1, 0.1)
    assert counts(dataset) == [10, 10, 10]
    assert "have 10 / 10 / 10 classes, not 20 / 5 / 5" in dataset.printed
    uneven = [f"{a}/{p}{a}" for a, n in (("cat", 10), ("dog", 3), ("owl", 3)) for p in PLACES[:n]]
    source = folders(tmp_path / "uneven", uneven)
    assert [counts(prepare(source, "--seed", seed)) for seed in range(3)] == [[10, 3, 3]] * 3


def test_two_numbered_sets_get_five_classes_in_each_split(tmp_path, prepare, refused):
    source = folders(tmp_path / "s", [f"{name}/{n:03}" for name in ("birds", "cars") for n in range(8)])
    assert counts(prepare(source, *offered(refused(source))[-1])) == [6, 5, 5]
    assert counts(prepare(*source.iterdir(), "--sets", "separate")) == [6, 5, 5]


@pytest.mark.parametrize("sidecars", [False, True])
def test_folders_called_parts_may_be_the_classes(sidecars, tmp_path, prepare, refused):
    parts = {f"part_0{label[-1]}": images for label, images in CLASSES.items()}
    source = layouts.class_folders(tmp_path / "s", parts)

    def describe(column):
        rows = [(f"{c}/{i}", ANIMALS[i]) for c, i, _ in samples(parts)]
        if sidecars:
            for key, value in rows:
                put(source / f"{key}.json", json.dumps({column: value}))
        else:
            put(source / "metadata.csv", f"file_name,{column}\n" + "".join(f"{k}.png,{v}\n" for k, v in rows))

    describe("operator")
    by_folder, by_column = offered(refused(source))
    assert sizes(prepare(source, *by_folder)) == {part: len(images) for part, images in parts.items()}
    listed = {ANIMALS[i]: min(6, 7 - i) for i in range(7)}
    assert sizes(prepare(source, *by_column)) == listed
    describe("label")
    assert sizes(prepare(source)) == listed


def test_class_folders_with_sidecars_in_an_archive(tmp_path, prepare, refused):
    def archive(name, about):
        files = [(f"{c}/{i}.png", encoded(x)) for c, i, x in samples(CLASSES)]
        files += [(f"{c}/{i}.json", json.dumps({"by": about(c, i)}).encode()) for c, i, _ in samples(CLASSES)]
        return put_tar(tmp_path / name, files)

    assert sizes(prepare(archive("photos_2024.tar", lambda c, i: ANIMALS[i]))) == SIZES
    assert sizes(prepare(archive("photos_000.tar", lambda c, i: c))) == SIZES
    source = archive("photos_001.tar", lambda c, i: ANIMALS[i])
    by_folder, by_field = offered(refused(source))
    assert sizes(prepare(source, *by_folder)) == SIZES
    assert set(sizes(prepare(source, *by_field))) == set(ANIMALS[:7])


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ("cifar10-000000.tar cifar10-000001.tar cifar100-000000.tar", 2),
        ("cifar-10.npz cifar-100.npz cifar10_train.npz cifar10_test.npz", 3),
        ("set1.tar set2.tar", 2),
        ("pets-train-099.tar pets-train-100.tar pets-val.tar", 1),
        ("pets-1.tar pets-2.tar pets-10.tar", 1),
        ("data_batch_2.pkl data_batch_3.pkl", 1),
        ("train-00000-of-00002-0a1b2c3d4e5f6a7b.parquet test-00000-of-00001-9f8e7d6c5b4a3921.parquet", 1),
    ],
)
def test_numbers_that_name_a_set_and_numbers_that_count_shards(files, count):
    assert len(set(sets_of(files.split()).values())) == count


def test_shards_of_two_sets_whose_names_differ_by_a_number(tmp_path, prepare, refused):
    for name, classes in (("cifar10", CLASSES), ("cifar100", OTHERS)):
        files = [(f"{c}_{i}.png", encoded(x)) for c, i, x in samples(classes)]
        files += [(f"{c}_{i}.cls", c[-1].encode()) for c, i, _ in samples(classes)]
        put_tar(tmp_path / f"s/{name}-000000.tar", files)
    assert "--sets separate" in refused(tmp_path / "s")
    expected = {f"{name}/{c[-1]}": n for name in ("cifar10", "cifar100") for c, n in SIZES.items()}
    assert sizes(prepare(tmp_path / "s", "--sets", "separate")) == expected


def with_label(root, label, names=tuple(CLASSES)):
    classes = dict(zip(names, CLASSES.values(), strict=True)) | {label: OTHERS["kind0"]}
    put(
        root / "labels.csv",
        "filename,label\n" + "".join(f"{n}.png,{c}\n" for n, c in flat_images(root, classes)),
    )
    return root


@pytest.mark.parametrize("mark", ["NA", "N/A", "null", "?", "NaN", "unlabeled_pool"])
def test_a_mark_for_a_missing_label_is_no_class(mark, tmp_path, prepare):
    source = with_label(tmp_path / "s", mark)
    assert sizes(prepare(source)) == SIZES
    assert sizes(prepare(source, "--keep", mark)) == SIZES | {mark: 2}


def test_marks_that_may_be_classes(tmp_path, prepare, refused):
    assert sizes(prepare(with_label(tmp_path / "symbols", "?", "+=!123")))["?"] == 2
    nested = layouts.class_folders(tmp_path / "listed", CLASSES | {"unknown": OTHERS["kind0"]})
    plain = shutil.copytree(nested, tmp_path / "plain")
    put(nested / "train.txt", "\n".join(str(path.relative_to(nested)) for path in nested.rglob("*.png")))
    codes = with_label(tmp_path / "codes", "NA", ["DE", "FR", "ZA", "KE", "US", "JP"])
    for source, mark in ((codes, "NA"), (plain, "unknown"), (nested, "unknown")):
        assert f"--keep {mark} for a class, or --ignore {mark} " in refused(source)
        assert sizes(prepare(source, "--keep", mark))[mark] == 2
        assert sorted(sizes(prepare(source, "--ignore", mark)).values()) == list(SIZES.values())


@pytest.mark.parametrize("name", ["unlabeled_pool", "extra-unlabelled", "unsorted_pool"])
def test_a_pool_of_unlabelled_images_is_no_class(name, tmp_path, prepare):
    assert sizes(prepare(layouts.class_folders(tmp_path / "s", CLASSES | {name: OTHERS["kind0"]}))) == SIZES


@pytest.mark.parametrize("layout", [layouts.flat_with_lists, layouts.parquet])
@pytest.mark.parametrize("placeholder", ["kind0", "unknown"])
def test_a_test_part_with_one_label_is_unlabelled(layout, placeholder, tmp_path, prepare):
    test = (
        {"hidden": OTHERS["kind3"]} if layout is layouts.flat_with_lists else {placeholder: OTHERS["kind3"]}
    )
    source = layout(tmp_path / "s", {"train": CLASSES, "test": test})
    if (sheet := source / "test.csv").exists():
        put(sheet, sheet.read_text().replace(",hidden", f",{placeholder}"))
    assert sizes(prepare(source)) == sizes(prepare(source, "--split-by-class")) == SIZES
