"""Labels from lists, shards and folders as other tools leave them; and the choice where two readings fit."""

import json
import re
import shlex
import shutil

import numpy as np
import pyarrow.parquet
import pytest

from dist_msml.core.errors import UserError
from dist_msml.importers.support import read_support
from tests.data import layouts
from tests.data.layouts import encoded, flat_images, members, pictures, put, put_tar, samples, sizes

CLASSES = layouts.uneven_classes()
SIZES = {label: len(images) for label, images in CLASSES.items()}
OTHERS = layouts.uneven_classes(seed=1)
SPLITS = pictures()
MEMBERS = {split: set(classes) for split, classes in SPLITS.items()}


def text(header, row):
    return lambda rows: header + "".join(row.format(n=n, c=c, m=n % 2) + "\n" for n, c in rows)


def advised(message):
    """The options that a message offers."""
    pattern = r"--(?:ignore|keep|sets|label-column|image-column) (?:'[^']+'|[\w.]*\w)"
    return [shlex.split(option) for option in re.findall(pattern, message)]


def coco(rows):
    return {
        "info": {},
        "images": [{"id": n + 7, "file_name": f"{n}.png"} for n, _ in rows],
        "categories": [{"id": int(c[-1]), "name": c} for c in CLASSES],
        "annotations": [{"image_id": n + 7, "category_id": int(c[-1])} for n, c in rows],
    }


def one_hot(rows):
    lines = [",".join([str(n), *(str(int(c == name)) for name in CLASSES)]) for n, c in rows]
    return "\n".join([",".join(["image", *CLASSES]), *lines])


LISTS = {
    "any_header.csv": text("Foto;Art\n", "{n}.png;{c}"),
    "ids.csv": text("id,diagnosis,width\n", "{n},{c},{m}"),
    "indexed.csv": text(",photo,diagnosis\n", "{n},{n}.png,{c}"),
    "one_hot.csv": one_hot,
    "headerless.csv": text("", "{n}.png,{c}"),
    "spaced.txt": text("", "my photos/{n}.png {c}"),
    "label_first.txt": text("", "{c} {n}.png"),
    "mxnet.lst": text("", "{n}\t{c}\t{n}.png"),
    "metadata.jsonl": text("", '{{"file_name": "{n}.png", "text": "photo {n}", "kind": "{c}"}}'),
    "records.json": lambda rows: [{"image": f"{n}.png", "label": [c]} for n, c in rows],
    "by_file.json": lambda rows: {f"{n}.png": c for n, c in rows},
    "by_class.json": lambda rows: {k: [f"{n}.png" for n, c in rows if c == k] for k in CLASSES},
    "by_column.json": lambda rows: {"file": [f"{n}.png" for n, _ in rows], "label": [c for _, c in rows]},
    "coco.json": coco,
}


@pytest.mark.parametrize("name", LISTS)
def test_lists_of_other_tools(name, tmp_path, prepare):
    content = LISTS[name](flat_images(tmp_path / "s/my photos", CLASSES))
    put(tmp_path / "s" / name, content if isinstance(content, str) else json.dumps(content))
    assert sizes(prepare(tmp_path / "s")) == SIZES


@pytest.mark.parametrize(
    ("encoding", "word"),
    [
        ("cp1252", "Käfer"),
        ("utf-16", "Käfer"),
        ("utf-8", "é"),
        ("cp1251", "Собака"),
        ("cp932", "しば犬の写真です"),
    ],
)
def test_lists_in_excels_encodings(encoding, word, tmp_path, prepare):
    rows = flat_images(tmp_path / "s", CLASSES)
    put(
        tmp_path / "s/labels.csv",
        text("filename;label\r\n", "{n}.png;" + word + " {c}\r")(rows).encode(encoding),
    )
    assert sizes(prepare(tmp_path / "s")) == {f"{word} {label}": n for label, n in SIZES.items()}


@pytest.mark.parametrize(
    "test", [text("id,site\n", "{n},{m}"), text("id,site,disease\n", "{n},{m},"), text("id\n", "{n}"), None]
)
def test_a_competition_with_an_unlabelled_test_part(test, tmp_path, prepare):
    rows = flat_images(tmp_path / "s/train_images", CLASSES)
    hidden = flat_images(tmp_path / "s/test_images", OTHERS)
    put(tmp_path / "s/train.csv", text("id,site,disease\n", "{n},{m},{c}")(rows))
    put(tmp_path / "s/sample_submission.csv", text("id,disease\n", "{n},kind0")(hidden))
    if test:
        put(tmp_path / "s/test.csv", test(hidden))
    options = (
        []
        if test and "disease" not in test(hidden) and "site" in test(hidden)
        else ["--label-column", "disease"]
    )
    plain = prepare(layouts.class_folders(tmp_path / "plain", CLASSES))
    dataset = prepare(tmp_path / "s", *options)
    assert (sizes(dataset), dataset.data_hash) == (SIZES, plain.data_hash)


def test_two_columns_that_could_be_the_label(tmp_path, prepare, refused):
    rows = flat_images(tmp_path / "s", CLASSES)
    put(tmp_path / "s/labels.csv", text("mask,photo,site,my kind\n", "m{n}.png,{n}.png,{m},{c}")(rows))
    site, kind = advised(refused(tmp_path / "s", "--image-column", "photo"))
    assert site == ["--label-column", "site"]
    assert sizes(prepare(tmp_path / "s", "--image-column", "photo", *kind)) == SIZES
    assert "no column 'sort'" in refused(tmp_path / "s", "--image-column", "photo", "--label-column", "sort")


def test_imagefolder_with_the_same_file_names_in_each_split(tmp_path, prepare):
    for split, classes in SPLITS.items():
        rows = flat_images(tmp_path / "s" / split / "images", classes)
        put(tmp_path / "s" / split / "metadata.csv", text("file_name,label\n", "images/{n}.png,{c}")(rows))
    assert members(prepare(tmp_path / "s")) == MEMBERS


@pytest.mark.parametrize("form", ["numbers", "paths", "by file", "by class", "by split", "classes by split"])
def test_split_lists_of_few_shot_repositories(form, tmp_path, prepare):
    source, whole = tmp_path / "s", {}
    for stem, (split, classes) in zip(("base", "val", "novel"), SPLITS.items(), strict=True):
        layouts.class_folders(source / "images", classes)
        rows = [(f"/home/me/images/{c}/{i}.png", list(classes).index(c), c) for c, i, _ in samples(classes)]
        paths, labels, _ = zip(*rows, strict=True)
        whole[split] = rows if form == "by split" else list(classes)
        if form in ("numbers", "paths"):
            put(
                source / f"{split}.txt",
                "".join(f"{p} {n if form == 'numbers' else ''}\n" for p, n, _ in rows),
            )
        elif form == "by file":
            content = {"label_names": list(classes), "image_names": paths, "image_labels": labels}
            put(source / f"{stem}.json", json.dumps(content))
        elif form == "by class":
            content = {
                "class_names": [c.upper() for c in classes],
                "class_roots": [f"./x/{c}/" for c in classes],
            }
            put(source / f"{split}.json", json.dumps(content))
        else:
            put(source / "split.json", json.dumps(whole))
    dataset = prepare(source)
    assert members(dataset) == MEMBERS and set(sizes(dataset).values()) == {3}
    assert members(prepare(*source.iterdir())) == MEMBERS


@pytest.mark.parametrize("under", ["", "train"])
def test_a_list_that_contradicts_the_folders(under, tmp_path, prepare, refused):
    source = layouts.class_folders(tmp_path / "s" / under, CLASSES)
    rows = [f"{c}/{i}.png,place{i}" for c, i, _ in samples(CLASSES)]
    put(source / "metadata.csv", "\n".join(["filename,category", *rows]))
    folders, column = advised(refused(tmp_path / "s"))
    assert sizes(prepare(tmp_path / "s", *folders)) == SIZES
    assert sizes(prepare(tmp_path / "s", *column)) == {f"place{i}": min(6, 7 - i) for i in range(7)}
    put(source / "metadata.csv", "\n".join(["filename,category,kind", *(f"{r},{r[:5]}" for r in rows)]))
    assert sizes(prepare(tmp_path / "s")) == SIZES
    put(source / "metadata.csv", "\n".join(["filename,photographer", *rows]))
    assert sizes(prepare(tmp_path / "s")) == SIZES


@pytest.mark.parametrize(
    ("classes", "extra"),
    [
        ("", "Unlabeled"),
        ("", "_to sort/2026"),
        ("", "kind1/thumbs"),
        ("", "@Recycle/kind1"),
        ("labelled", "unlabelled"),
        ("train", "test"),
        ("train", "test_images"),
        ("train", "test/test"),
        ("train", "test/unknown"),
    ],
)
def test_unlabelled_folders_are_no_classes(classes, extra, tmp_path, prepare):
    layouts.class_folders(tmp_path / "s" / classes, CLASSES)
    flat_images(tmp_path / "s" / extra, OTHERS)
    assert sizes(prepare(tmp_path / "s")) == SIZES


@pytest.mark.parametrize(("classes", "extra"), [("", "test"), ("birds", "new")])
def test_a_folder_that_may_be_unlabelled(classes, extra, tmp_path, prepare, refused):
    layouts.class_folders(tmp_path / "s" / classes, CLASSES)
    flat_images(tmp_path / "s" / extra, OTHERS)
    keep, ignore = advised(refused(tmp_path / "s"))
    assert sizes(prepare(tmp_path / "s", *keep))[extra] == 27
    assert sizes(prepare(tmp_path / "s", *ignore)) == SIZES


def test_other_tools_files_change_nothing(tmp_path, prepare):
    source = layouts.class_folders(tmp_path / "s", CLASSES)
    for label, i, _ in samples(CLASSES):
        put(source / label / f"{i}.txt", "0 0.5 0.5 0.2 0.2")
        put(source / label / f"{i}.png.json", '{"category": "photo"}')
    files = {"train.csv": "epoch,loss\n1,0.5", "test.txt": "to do", "a.json": "{", "features.pkl": "x"}
    files |= {"run/config.yaml": "", "run/metrics.jsonl": "", "run/curve.png": "", "b.json": '{"a": [1]}'}
    files |= {"classes.txt": "\n".join(CLASSES), "labels.json": json.dumps(dict(enumerate(CLASSES)))}
    for name, content in files.items():
        put(source / name, content)
    assert sizes(prepare(source)) == SIZES


@pytest.mark.parametrize(
    "layout", [layouts.split_folders, layouts.flat_with_lists, layouts.web_shards, layouts.parquet, None]
)
def test_two_sets_that_number_their_classes_alike(layout, tmp_path, prepare, refused):
    for seed, name in enumerate(("birds", "cars")):
        splits = pictures(seed=seed)
        numbered = {
            s: {str(layouts.numbers(splits)[c]): x for c, x in cs.items()} for s, cs in splits.items()
        }
        if layout:
            layout(tmp_path / name / "data", numbered)
        else:
            layouts.class_folders(
                tmp_path / name / "data", {c: x for cs in numbered.values() for c, x in cs.items()}
            )
    sources = [tmp_path / "birds/data", tmp_path / "cars/data"]
    message = refused(*sources)
    assert "birds" in message and "cars" in message
    separate, join = advised(message)
    assert list(sizes(prepare(*sources, *separate)).values()) == [3] * 18
    assert list(sizes(prepare(*sources, *join)).values()) == [6] * 9


def shards(root, fields):
    rows = list(enumerate(samples(CLASSES)))
    for part in range(2):
        files = [
            (f"{n:05}.{name}", content if isinstance(content, bytes) else content.encode())
            for n, (label, _, image) in rows[part::2]
            for name, content in {"png": encoded(image), **fields(n, label)}.items()
        ]
        put_tar(root / f"{part:05}.tar", files)
    return root


@pytest.mark.parametrize(
    "fields",
    [
        lambda n, c: {"txt": c},
        lambda n, c: {"label": c, "txt": f"photo {n}"},
        lambda n, c: {"class.txt": c},
        lambda n, c: {"json": json.dumps({"key": n, "width": n % 2, "about": {"kind": c}})},
    ],
)
def test_shards_with_the_label_in_another_field(fields, tmp_path, prepare):
    assert sizes(prepare(shards(tmp_path / "s", fields))) == SIZES


def test_shards_that_need_a_choice(tmp_path, prepare, refused):
    assert "no .cls file" in refused(shards(tmp_path / "bare", lambda n, c: {}))
    mask = encoded(np.zeros((8, 8), np.uint8))
    source = shards(tmp_path / "s", lambda n, c: {"mask.png": mask, "kind": c, "site": str(n % 2)})
    image, _ = advised(refused(source))
    kind, _ = advised(refused(source, *image))
    assert sizes(prepare(source, *image, *kind)) == SIZES


def test_parquet_with_other_columns_and_an_unlabelled_test_part(tmp_path, prepare, refused):
    rows = [{"photo": encoded(x), "scan": b"", "kind": c, "site": i % 2} for c, i, x in samples(CLASSES)]
    hidden = [row | {"kind": None} for row in rows]
    (tmp_path / "s").mkdir()
    for split, part in {"train": rows, "test": hidden}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), tmp_path / f"s/{split}.parquet")
    assert "--image-column" in refused(tmp_path / "s")
    kind, _ = advised(refused(tmp_path / "s", "--image-column", "photo"))
    assert sizes(prepare(tmp_path / "s", "--image-column", "photo", *kind)) == SIZES


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layout", [layouts.split_folders, layouts.flat_with_lists, layouts.parquet])
def test_a_support_set_is_read_as_prepare_reads_it(layout, packed, tmp_path):
    source = layout(tmp_path / "s", SPLITS)
    if packed:
        source = tmp_path / shutil.make_archive(tmp_path / "packed", "zip", source)
    support = {label: {blob.read() for blob in blobs} for label, blobs in read_support(source).items()}
    assert support == {c: set(map(encoded, x)) for classes in SPLITS.values() for c, x in classes.items()}


def test_a_support_set_loses_nothing_in_silence(tmp_path, prepare, capsys):
    source = layouts.class_folders(tmp_path / "s/animals", CLASSES)
    flat_images(source / "unsorted", OTHERS)
    assert set(read_support(source.parent)) == set(CLASSES)
    assert "unsorted" in capsys.readouterr().err
    (source / "owl").mkdir()
    with pytest.raises(UserError, match=r"no images in .*owl"):
        read_support(source.parent)
    assert "Folders without images (1): s/animals/owl" in prepare(source.parent).printed
    put(source / "loose.png", encoded(OTHERS["kind0"][0]))
    with pytest.raises(UserError, match=r"no class's folder: loose\.png"):
        read_support(source.parent)


def test_one_listed_image_for_each_class_is_a_support_set(tmp_path):
    rows = flat_images(tmp_path / "s", {c: x[:1] for c, x in CLASSES.items()})
    put(tmp_path / "s/names.csv", text("photo,bird\n", "{n}.png,{c}")(rows))
    assert list(read_support(tmp_path / "s")) == list(CLASSES)


def test_a_label_retyped_in_a_word_processor_is_the_same_class(tmp_path):
    rows = flat_images(tmp_path / "s", CLASSES)
    spellings = ["Ross's {}", "Ross\u2019s {}", "Ross's\u00a0 {}\u200b"]
    lines = [f"{n}.png,{spellings[n % 3].format(c)}" for n, c in rows]
    put(tmp_path / "s/labels.csv", "\n".join(["filename,label", *lines]))
    assert [len(images) for images in read_support(tmp_path / "s").values()] == list(SIZES.values())


def test_one_list_keeps_the_splits_that_the_folders_give(tmp_path, prepare):
    lines = [f"{s}/{n}.png,{c}" for s, cs in SPLITS.items() for n, c in flat_images(tmp_path / "s" / s, cs)]
    put(tmp_path / "s/metadata.csv", "\n".join(["file_name,label", *lines]))
    assert members(prepare(tmp_path / "s")) == MEMBERS
