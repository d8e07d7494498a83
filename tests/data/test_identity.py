"""A class that weights were trained on is recognised in any guise, and no other class is."""

import hashlib
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from dist_msml.core.errors import UserError
from dist_msml.data import identity
from dist_msml.data.dataset import open_dataset
from dist_msml.data.fingerprints import fingerprints_of
from dist_msml.data.identity import class_identities, seen_classes
from dist_msml.data.names import read_names, spelling
from dist_msml.data.synthetic import draw_class
from dist_msml.data.writer import write_arrays
from tests.data.layouts import class_folders, encoded, members, put, split_folders


def photo(*seed):
    coarse = np.random.default_rng([*seed, len(seed)]).integers(0, 256, (6, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((40, 40), Image.Resampling.BICUBIC))


def photos(label, numbers=range(6)):
    return [photo(label, i) for i in numbers]


def resaved(images, side=40, quality=60):
    small = [Image.fromarray(x).resize((side, side), Image.Resampling.LANCZOS) for x in images]
    return [np.asarray(Image.open(io.BytesIO(encoded(x, "JPEG", quality=quality)))) for x in small]


def as_version_1(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["draw"]
    for split in manifest["splits"].values():
        split["classes"] = [{key: c[key] for key in ("name", "count", "hash")} for c in split["classes"]]
    put(folder / "manifest.json", json.dumps(manifest | {"format_version": 1}))
    return open_dataset(folder)


@pytest.fixture
def written(tmp_path):
    def write(splits, **options):
        folder = tmp_path / f"set{len(list(tmp_path.glob('set*')))}"
        write_arrays(folder, splits, **options)
        return open_dataset(folder)

    return write


@pytest.fixture
def seen(written):
    """Which classes of one set are refused to weights that were trained on another."""
    return lambda train, test: seen_classes(
        written({"test": test}), "test", class_identities(written({"train": train}), ["train"])
    )


GUISES = {
    "grown": photos(0, range(40)),
    "a subset": photos(0, [3, 17]),
    "half replaced": photos(0, range(10, 30)),
    "as JPEG": resaved(photos(0, range(20))),
    "a shrunk subset, grown": resaved(photos(0, [1, 2, 3, 4, 50, 51]), side=28, quality=85),
    "enlarged": resaved(photos(0, range(20)), side=200),
    "in grey": [np.asarray(Image.fromarray(x).convert("L")) for x in photos(0, range(20))],
}


@pytest.mark.parametrize("guise", GUISES)
def test_a_renamed_class_is_known_by_its_pictures(guise, seen, written):
    train, test = {"0": photos(0, range(20)), "1": photos(1)}, {"x": GUISES[guise], "y": photos(2)}
    assert seen(train, test) == ["x"]
    with pytest.raises(UserError, match=r"'0' \(train\) and 'x' \(test\)"):
        written({"train": train, "test": test})


def test_a_few_shared_pictures_do_not_make_one_class(seen):
    assert seen({"0": photos(0, range(20))}, {"0": photos(0, range(3)) + photos(1, range(17))}) == []


def test_pictures_that_all_look_alike_are_not_copies(seen, written):
    def from_a_fixed_camera(label):
        scenes = np.stack([photo(0)] * 6)
        for i, scene in enumerate(scenes):
            scene[4 * label : 4 * label + 2, 5 * i : 5 * i + 2] //= 2
        return scenes

    train, test = ({str(c): from_a_fixed_camera(c) for c in part} for part in (range(5), range(5, 10)))
    assert seen(train, test) == []
    written({"train": train, "test": test})
    with pytest.raises(UserError, match="same pictures"):
        written({"train": train, "test": test | {"copy": train["0"][:4]}})


def test_plain_colours_are_not_copies(seen):
    dark, light = ([np.full((9, 9), base + i, np.uint8) for i in range(6)] for base in (10, 200))
    assert seen({"0": dark}, {"0": light, "1": dark[:4]}) == ["1"]


@pytest.mark.parametrize(
    ("trained", "tested", "same"),
    [
        (["snow_owl", "fox"], ["Snow Owl", "hare"], True),
        (["Éléphant", "fox"], ["elephant", "hare"], True),
        (["017.Cardinal", "018.Catbird"], ["cardinal", "hare"], True),
        (["n01532829", "n01558993"], ["n01532829", "n01930112"], True),
        (["owl", "fox"], ["zoo/owl", "farm/hen"], True),
        (["rex/2026-03-01", "tom/2026-03-02"], ["rex/2026-05-07", "bo/2026-05-08"], True),
        (["猫", "犬"], ["猫", "鳥"], True),
        (["apple/scab", "fig/rust"], ["pear/scab", "plum/mould"], False),
        *((names, names, False) for names in (["000", "001"], ["class1", "class2"], ["A", "B"])),
        *(
            (names, names, False)
            for names in (["bird_1", "bird_2"], ["other", "class_a"], ["train/0", "val/0"])
        ),
    ],
)
def test_a_name_counts_where_it_says_something(trained, tested, same, seen):
    train, test = (
        {name: photos(base + i) for i, name in enumerate(n)} for base, n in ((0, trained), (5, tested))
    )
    assert seen(train, test) == tested[:1] * same


def test_spellings():
    for names in (
        ["snow_owl", "Snow-Owl", "SnowOwl", "snow owl."],
        ["07", "7"],
        ["café 01", "cafe\u0301_1", "CAFE1"],
    ):
        assert len(set(map(spelling, names))) == 1
    distinct = [
        "A",
        "a",
        "é",
        "e",
        "1_11",
        "11_1",
        "1.5",
        "1.05",
        "1",
        "-1",
        "c++",
        "c#",
        "_",
        "-",
        "かき",
        "かぎ",
    ]
    assert len(set(map(spelling, distinct))) == len(distinct)
    assert not any(name.whole for name in read_names(["train-glyph000", "train-glyph001"]))


def test_fingerprints_never_change():
    """Manifests and weights hold them."""
    pixels = np.frombuffer(b"".join(hashlib.sha256(bytes([i])).digest() for i in range(32)), np.uint8)
    assert fingerprints_of([Image.fromarray(pixels.reshape(32, 32))])[0].hex() == "f086ae3c5b634174"


def test_a_large_split_is_recorded_in_part(seen, written, monkeypatch):
    monkeypatch.setattr(identity, "SKETCHED_PICTURES", 16)
    train = {"0": photos(0, range(80))}
    assert len(class_identities(written({"train": train}), ["train"])[0]) < 200
    assert seen(train, {"x": resaved(train["0"][:30]), "y": photos(1)}) == ["x"]


def test_every_rotation_of_a_seen_class_is_named(written):
    recorded = class_identities(written({"train": {"0": photos(0)}}, rotations=4), ["train"])
    turned = written({"test": {"x": photos(0, range(8)), "y": photos(1)}}, rotations=4)
    assert len(recorded) == 1
    assert seen_classes(turned, "test", recorded) == [f"x/rot{d:03d}" for d in (0, 90, 180, 270)]


def test_a_version_1_set_is_fingerprinted_from_its_shards(tmp_path, cache):
    write_arrays(tmp_path / "set", {"train": {"0": photos(0), "1": photos(1)}}, shard_images=5)
    expected = class_identities(open_dataset(tmp_path / "set"), ["train"])
    old = as_version_1(tmp_path / "set")
    assert class_identities(old, ["train"]) == expected
    (cached,) = (path for path in (cache / "fingerprints").iterdir() if not path.suffix)
    cached.write_bytes(cached.read_bytes()[:-8])
    assert class_identities(old, ["train"]) == expected
    shutil.rmtree(tmp_path / "set")
    assert class_identities(old, ["train"]) == expected


def test_a_damaged_record_is_refused(written):
    with pytest.raises(UserError, match="damaged, or from a newer"):
        seen_classes(written({"test": {"0": photos(0)}}), "test", ["3:what:comes:next"])


def test_exact_copies_count_once_and_older_weights_still_know_the_class(written):
    images = photos(0, [0, 1, 1, 2])
    hashes = sorted(hashlib.sha256(b"40 40 " + x.tobytes()).digest() for x in images)
    dataset = written({"test": {"0": images, "1": photos(1)}})
    assert dataset.data_hash == written({"test": {"0": photos(0, range(3)), "1": photos(1)}}).data_hash
    assert seen_classes(dataset, "test", [hashlib.sha256(b"".join(hashes)).hexdigest()]) == ["0"]


def test_glyphs_that_only_resemble_each_other_are_not_copies(written):
    glyphs = open_dataset("synthetic")
    drawn = {f"train-glyph{i:03d}": draw_class([7, i]) for i in range(40)}
    assert seen_classes(written({"test": drawn}), "test", class_identities(glyphs, glyphs.splits)) == []


def numbered(count, pictures=range(2), name="c{}"):
    return {name.format(c): photos(c, pictures) for c in range(count)}


def test_growing_classes_stay_in_their_splits(tmp_path, prepare):
    before = members(prepare(class_folders(tmp_path / "a", numbered(20))))
    assert members(prepare(class_folders(tmp_path / "b", numbered(20, range(4))))) == before
    assert not members(prepare(class_folders(tmp_path / "c", numbered(25))))["test"] & before["train"]


@pytest.mark.parametrize("version", [1, 2])
def test_overwriting_keeps_every_class_in_its_split(version, tmp_path, prepare):
    out = tmp_path / "out"
    first = prepare(class_folders(tmp_path / "a", numbered(15)), out=out)
    hashes = [c.hash for c in first.classes("train")]  # All that older weights record.
    if version == 1:
        as_version_1(out)
    renamed = class_folders(tmp_path / "b", numbered(40, range(3), "9{}"))
    after = members(prepare(renamed, "--overwrite", out=out))
    assert [len(names) for names in after.values()] == [26, 6, 8]
    assert all({f"9{name[1:]}" for name in names} <= after[s] for s, names in members(first).items())
    anew = prepare(renamed, "--overwrite", "--fractions", 0, 0, 1, out=out)
    assert set(seen_classes(anew, "test", hashes)) == {f"9{name[1:]}" for name in members(first)["train"]}


@pytest.mark.parametrize(
    "visits", [("visit1", "visit2"), ("left", "right"), ("2026-03-{}", "x{}"), ("a{}", "b{}")]
)
def test_the_visits_of_a_class_stay_in_one_split(visits, tmp_path, prepare):
    classes = {f"pet{c}/{v.format(c)}": photos(c, [i, i + 2]) for c in range(9) for i, v in enumerate(visits)}
    splits = members(prepare(class_folders(tmp_path / "source", classes)))
    assert sum(len({name.split("/")[0] for name in names}) for names in splits.values()) == 9


def test_visits_of_too_few_classes_are_refused(tmp_path, prepare, refused):
    classes = {f"{pet}/day{i}": photos(c, [i]) for c, pet in enumerate(["rex", "tom"]) for i in range(8)}
    source = class_folders(tmp_path / "source", classes)
    assert "--fractions 0 0 1" in refused(source)
    assert prepare(source, "--fractions", 0, 0, 1).splits == ["test"]
    val, test = put(tmp_path / "v.txt", "rex/day0\nrex/day1"), put(tmp_path / "t.txt", "rex/day2\nrex/day3")
    listed = prepare(source, "--val-classes", val, "--test-classes", test)
    assert seen_classes(listed, "test", class_identities(listed, ["train"])) == []


def test_a_copy_stays_in_the_split_of_its_original(tmp_path, prepare):
    classes = numbered(9, range(4)) | {f"c{c + 50}": resaved(photos(c, range(5))) for c in range(9)}
    splits = members(prepare(class_folders(tmp_path / "source", classes)))
    assert sum(len({int(name[1:]) % 50 for name in names}) for names in splits.values()) == 9


@pytest.mark.parametrize("twins", [("farm/owl", "zoo/owl"), ("pet1/visit1", "pet1/visit2")])
def test_related_names_in_given_splits_are_refused(twins, tmp_path, prepare, refused):
    classes = [
        {twins[n]: photos(n, [9])} | {f"c{n}{c}/d{n}{c}": photos(n, [c]) for c in range(4)} for n in (0, 1)
    ]
    source = split_folders(tmp_path / "source", dict(zip(("train", "test"), classes, strict=True)))
    assert "look like one class" in refused(source)
    assert any(set(twins) <= names for names in members(prepare(source, "--split-by-class")).values())
    apart = prepare(source, "--separate-labels")
    assert seen_classes(apart, "test", class_identities(apart, ["train"])) == []


def test_two_spellings_are_refused(tmp_path, refused):
    source = class_folders(tmp_path / "source", numbered(6) | {"Émeu_1": photos(7), "emeu 01": photos(8)})
    assert "look like one class" in refused(source)


@pytest.mark.parametrize("twins", [("Snow_Owl", "snow owl"), ("07", "7")])
def test_two_spellings_in_arrays_or_in_a_version_1_set(twins, tmp_path, written):
    with pytest.raises(UserError, match="look like one class"):
        written({"train": {twins[0]: photos(0)}, "test": {twins[1]: photos(1)}})
    train, test = {twins[0]: photos(0), "a/x1": photos(2)}, {"twin": photos(1), "a/x2": photos(3)}
    write_arrays(tmp_path / "old", {"train": train, "test": test})
    manifest = tmp_path / "old/manifest.json"
    put(manifest, manifest.read_text().replace('"twin"', f'"{twins[1]}"'))
    old = as_version_1(tmp_path / "old")
    for recorded in (class_identities(old, ["train"]), [c.hash for c in old.classes("train")]):
        assert seen_classes(old, "test", recorded) == [twins[1]]
