import pickle
import shutil
import struct
import tarfile
import zipfile

import numpy as np
import pytest

from dist_msml.data import blobs
from dist_msml.data.dataset import open_dataset
from dist_msml.data.writer import write_arrays
from dist_msml.importers import tree
from tests.data import layouts
from tests.data.layouts import all_rows, encoded, members, pictures, plain_classes, put, put_tar

PICTURES = pictures()
NAMED = [
    layouts.split_folders,
    layouts.flat_with_lists,
    layouts.one_list,
    layouts.folders_with_class_lists,
    layouts.cache_pickles,
    layouts.category_pickles,
    layouts.parquet,
]


@pytest.fixture
def expected(tmp_path):
    write_arrays(tmp_path / "expected", PICTURES)
    return open_dataset(str(tmp_path / "expected"))


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
@pytest.mark.parametrize("layout", [*NAMED, layouts.untidy_split_folders, layouts.web_shards])
def test_every_layout_gives_the_same_rows(layout, packing, tmp_path, prepare, expected):
    source = layout(tmp_path / "source", PICTURES)
    if packing:
        source = shutil.make_archive(tmp_path / "packed", packing, tmp_path, "source")
    dataset = prepare(source)
    assert dataset.printed.startswith("Found ")
    assert dataset.data_hash == expected.data_hash
    for split in PICTURES:
        assert np.array_equal(all_rows(dataset, split), all_rows(expected, split))
    if layout in NAMED:
        assert members(dataset) == {split: set(classes) for split, classes in PICTURES.items()}


@pytest.mark.parametrize(
    "layout", [layouts.split_folders, layouts.flat_with_lists, layouts.cache_pickles, layouts.web_shards]
)
def test_the_parts_of_a_source_can_be_given_one_by_one(layout, tmp_path, prepare, expected):
    assert prepare(*layout(tmp_path / "source", PICTURES).iterdir()).data_hash == expected.data_hash


def test_lists_alone_find_the_images_beside_them(tmp_path, prepare, expected, monkeypatch):
    monkeypatch.chdir(layouts.flat_with_lists(tmp_path / "source", PICTURES))
    assert prepare("train.csv", "val.csv", "test.csv").data_hash == expected.data_hash


def test_a_prepared_set_can_be_prepared_again(tmp_path, prepare, expected):
    again = prepare(tmp_path / "expected")
    assert (again.data_hash, members(again)) == (expected.data_hash, members(expected))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("class_name,image_name", "{label},{file}"),
        ("filename,class", "./images/{file},{label}"),
        ("\ufeffFileName;Label\r", "{file};{label}\r\n;\r"),
        ('My list\n\n"File Name"\t"Class"\tnotes', '"{file}"\t {label} \ta, b; c'),
        (",image_id,label", "7,{stem},{label}"),
        ("path,label", "C:\\Users\\me\\images\\{file},{label}"),
    ],
)
def test_lists_as_spreadsheets_save_them(header, row, tmp_path, prepare, expected):
    dataset = prepare(layouts.flat_with_lists(tmp_path / "source", PICTURES, header, row))
    assert (dataset.data_hash, members(dataset)) == (expected.data_hash, members(expected))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("filename,label\nva0_0.png,va0\ngone.png,va0", "gone.png ("),
        ("filename,label\nva0_0.png,", "val.csv, line 2: the label is empty"),
        ("filename,label\ntr0_0.png,va0", "tr0_0.png is already listed"),
        ("filename,label\nva0_0.png,va0\nva0_1.png,VA0", "look like one class"),
        ("filename,label\n", "val.csv lists no images"),
        ("one,two", "val.csv needs a header"),
        ("filename,label\nva0_0.png,gull, herring", "val.csv, line 2 has 3 cells for 2 columns"),
        ("filename,label,note\nva0_0.png,a,\nva0_1.png,a,\nva1_0.png,gull, herring,", "line 4 has 4 cells"),
        ('filename,label\nva0_0.png,"va0\nva0_1.png,va0', "Close its quotation mark"),
    ],
)
def test_a_bad_list_is_named(content, message, tmp_path, refused):
    source = layouts.flat_with_lists(tmp_path / "source", PICTURES)
    put(source / "val.csv", content)
    assert message in refused(source)


def test_a_missing_file_is_not_replaced_by_its_namesake(tmp_path, refused):
    source = layouts.one_list(tmp_path / "source", PICTURES)
    (source / "images/va1/2.png").unlink()
    assert "cannot be found:\n  va1\\2.png" in refused(source)


def test_what_is_not_used_is_named(tmp_path, prepare):
    source = layouts.class_folders(tmp_path / "source", plain_classes(6))
    put(source / "cover.png", encoded(PICTURES["val"]["va0"][0]))
    put(source / "tr0" / "clip.mov", b"video")
    put(source / "tr0" / ".DS_Store", b"litter")
    printed = prepare(source).printed
    assert "cover.png" in printed and "clip.mov" in printed and "DS_Store" not in printed


def test_nested_class_folders(tmp_path, prepare, refused):
    classes = {f"group{i // 6}/kind{i % 6}": x for i, x in enumerate(plain_classes(12).values())}
    source = layouts.class_folders(tmp_path / "source", classes)
    assert set().union(*members(prepare(source, "--separate-labels")).values()) == set(classes)
    joined = prepare(source, "--class-level", 2)
    assert [c.count for split in joined.splits for c in joined.classes(split)] == [4] * 6
    put(source / "group0/kind0/more/0.png", encoded(PICTURES["val"]["va0"][0]))
    assert "--class-level 2" in refused(source)


def test_classes_called_train_and_test_are_classes(tmp_path, prepare):
    names = ["train", "test", "bullet train", "test tube", "bus", "car"]
    source = layouts.class_folders(
        tmp_path / "train", dict(zip(names, plain_classes(6).values(), strict=True))
    )
    assert set().union(*members(prepare(source)).values()) == set(names)


def test_the_output_may_lie_inside_the_source(tmp_path, prepare):
    source = layouts.class_folders(tmp_path / "source", plain_classes(6))
    assert prepare(source, out=source / "out").data_hash == prepare(source, out=source / "out").data_hash


def test_a_python_2_pickle(tmp_path, prepare):
    images = PICTURES["test"]["te0"]

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\x00K\x01\x87R(K\x03" + text(b"|") + b"NNNI-1\nI-1\nK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b") + b"\x87R"
    array += b"(K\x01(K\x03K\x08K\x08K\x03t" + dtype + b"\x89" + text(images.tobytes()) + b"tb"
    rows = b"}" + text(b"n01") + b"](K\x00K\x01K\x02es"
    content = b"\x80\x02}(" + text(b"image_data") + array + text(b"class_dict") + rows + b"u."
    dataset = prepare(put(tmp_path / "mini-imagenet-cache-test.pkl", content))
    assert members(dataset) == {"test": {"n01"}}
    assert {row.tobytes() for row in all_rows(dataset, "test")} == {image.tobytes() for image in images}


def test_a_pickle_runs_no_code(tmp_path, refused):
    class MakesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert "would run" in refused(put(tmp_path / "train.pkl", pickle.dumps({"data": MakesFile()})))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "holds list"),
        ({"data": np.zeros((2, 4, 4, 3), np.float32), "labels": [0, 1]}, "float32"),
        ({"data": np.zeros((2, 3, 4, 4), np.uint8), "labels": [0, 1]}, "(3, 4, 4)"),
        ({"data": np.zeros((2, 4, 4, 3), np.uint8), "labels": [0]}, "one to one"),
        ({"data": np.array([None]), "labels": [0]}, "array of object"),
    ],
)
def test_a_pickle_of_something_else(content, message, tmp_path, refused):
    assert message in refused(put(tmp_path / "train.pkl", pickle.dumps(content)))


@pytest.mark.parametrize("name", ["a.pkl", "a.zip", "a.tar.gz", "a.parquet"])
def test_an_error_page_saved_as_the_file(name, tmp_path, refused):
    assert f"{name} is a web page" in refused(put(tmp_path / name, "<!DOCTYPE html><html>Quota exceeded"))


@pytest.mark.parametrize("kind", ["zip", "gztar", "pickle", "parquet"])
def test_a_cut_file_is_named(kind, tmp_path, refused):
    layout = {"pickle": layouts.cache_pickles, "parquet": layouts.parquet}.get(kind, layouts.split_folders)
    source = layout(tmp_path / "source", PICTURES)
    if layout is layouts.split_folders:
        source = put(tmp_path / "packed" / "x.txt", "").parent
        shutil.make_archive(source / "all", kind, tmp_path / "source")
    file = min(path for path in source.rglob("*") if path.is_file())
    file.write_bytes(file.read_bytes()[:-6])
    assert f"{file} is cut short" in refused(source)


@pytest.mark.parametrize("damage", ["at a header", "inside a header", "flipped"])
def test_a_tar_that_only_seems_to_end(damage, tmp_path, refused):
    file = put_tar(tmp_path / "a.tar", [(f"c{i}/0.png", encoded(x[0])) for i, x in plain_classes(9).items()])
    content, at = file.read_bytes(), 7 * 1024
    flipped = content[:at] + b"X" + content[at + 1 :]
    put(
        file, {"at a header": content[:at], "inside a header": content[: at + 99], "flipped": flipped}[damage]
    )
    assert "a.tar is cut short, damaged" in refused(file)


def test_links_in_a_tar_are_images(tmp_path, prepare):
    file = put_tar(tmp_path / "a.tar", [(f"{c}/0.png", encoded(x[0])) for c, x in plain_classes(6).items()])
    with tarfile.open(file, "a") as tar:
        link = tarfile.TarInfo("tr0/1.png")
        link.type, link.linkname = tarfile.SYMTYPE, "../tr1/0.png"
        tar.addfile(link)
    dataset = prepare(file)
    assert sum(c.count for split in dataset.splits for c in dataset.classes(split)) == 7


def test_a_sample_without_a_label_is_named(tmp_path, refused):
    image = encoded(PICTURES["val"]["va0"][0])
    files = [(f"{key}.png", image) for key in "abc"] + [("a.cls", b"0"), ("b.cls", b"1")]
    assert "c.png has no label" in refused(put_tar(tmp_path / "train.tar", files))


def test_limits_on_archives(tmp_path, refused, monkeypatch):
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/0.png", bytes(5000))
    nested = tmp_path / "big.zip"
    for level in range(tree.MAX_NESTING):
        nested = put_tar(tmp_path / f"{level}.tar", [(nested.name, nested.read_bytes())])
    assert "one inside another" in refused(nested)
    monkeypatch.setattr(blobs, "MAX_FILE_BYTES", 4000)
    assert "a/0.png has 5,000 bytes" in refused(tmp_path / "big.zip")
    monkeypatch.setattr(tree, "MAX_UNPACKED_BYTES", 4000)
    assert "big.zip unpacks past the limit" in refused(tmp_path / "big.zip")


def test_sources_that_hold_nothing(tmp_path, refused):
    assert "does not exist" in refused(tmp_path / "absent")
    assert "is not a folder, a zip" in refused(put(tmp_path / "a.rar", "x"))
    assert "found no images" in refused(put(tmp_path / "empty" / "notes.md", "x").parent)


def test_class_folders_outrank_notes_and_predictions(tmp_path, prepare):
    classes = plain_classes(6)
    source = layouts.class_folders(tmp_path / "source", classes)
    clean = prepare(source)
    rows = [f"{label}/{i}.png,tr0,0.5" for label, i, _ in layouts.samples(classes)]
    put(source / "guesses.csv", "\n".join(["path,label,probability", *rows]))
    put(source / "notes.csv", "filename,label\ncafé.png,blurred".encode("cp1252"))
    assert prepare(source).data_hash == clean.data_hash


def test_one_list_of_labels_is_split_by_class(tmp_path, prepare, refused):
    classes = plain_classes(6)
    source = layouts.flat_with_lists(tmp_path / "source", {"labels": classes})
    plain = prepare(layouts.class_folders(tmp_path / "plain", classes))
    assert prepare(source).data_hash == prepare(source, source / "labels.csv").data_hash == plain.data_hash
    put(source / "labels.csv", "Datei,Klasse")
    assert "labels.csv needs a header" in refused(source)


def test_an_earlier_prepared_set_in_the_source_makes_no_classes(tmp_path, prepare):
    source = layouts.class_folders(tmp_path / "source", plain_classes(6))
    assert prepare(source, out=source / "out").data_hash == prepare(source).data_hash


def test_groups_that_mention_a_split_are_groups(tmp_path, prepare):
    groups = ["bullet train", "test tube", "bus", "car", "van", "military base"]
    classes = dict(zip((f"{group}/{group[:3]}" for group in groups), plain_classes(6).values(), strict=True))
    source = layouts.class_folders(tmp_path / "source", classes)
    assert set().union(*members(prepare(source)).values()) == set(classes)


def test_a_zip_with_names_in_another_encoding_is_refused(tmp_path, refused):
    with zipfile.ZipFile(tmp_path / "old.zip", "w") as archive:
        archive.writestr("XX/0.png", encoded(PICTURES["val"]["va0"][0]))
    put(tmp_path / "old.zip", (tmp_path / "old.zip").read_bytes().replace(b"XX/", "狗/".encode("gbk")))
    assert "not UTF-8" in refused(tmp_path / "old.zip")


def test_twelve_bits_in_a_wide_file_are_bright(tmp_path, prepare):
    source = layouts.class_folders(tmp_path / "source", plain_classes(6))
    put(source / "tr0" / "dim.png", encoded(np.full((8, 8), 4095, np.uint16)))
    wide = prepare(source).data_hash
    put(source / "tr0" / "dim.png", encoded(np.full((8, 8), 202, np.uint8)))
    assert prepare(source).data_hash == wide
