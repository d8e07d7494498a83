import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dist_msml.core.errors import UserError
from dist_msml.data.dataset import open_dataset
from dist_msml.data.writer import write_arrays
from tests.data.layouts import SIDE, all_rows, pictures, put, put_tar

PICTURES = {
    split: {label: images[: 3 + i] for i, (label, images) in enumerate(classes.items())}
    for split, classes in pictures(count=6).items()
}


@pytest.fixture
def folder(tmp_path):
    write_arrays(tmp_path / "set", PICTURES, shard_images=5)
    return tmp_path / "set"


def by_class(dataset, split):
    classes = dataset.classes(split)
    parts = np.split(all_rows(dataset, split), np.cumsum([c.count for c in classes])[:-1])
    return {c.name: part for c, part in zip(classes, parts, strict=True)}


def test_rows_run_class_by_class(folder, two_workers):
    dataset = open_dataset(str(folder))
    for split, classes in PICTURES.items():
        rows = by_class(dataset, split)
        assert rows.keys() == classes.keys()
        for name, images in classes.items():
            assert sorted(x.tobytes() for x in rows[name]) == sorted(x.tobytes() for x in images)


def test_rotations_are_classes_of_their_own(folder, tmp_path):
    write_arrays(tmp_path / "turned", PICTURES, rotations=4, shard_images=5)
    plain, turned = open_dataset(str(folder)), open_dataset(str(tmp_path / "turned"))
    rows = by_class(turned, "train")
    assert len(rows) == len({c.hash for c in turned.classes("train")}) == 16
    assert {c.hash for c in plain.classes("train")} < {c.hash for c in turned.classes("train")}
    assert plain.data_hash != turned.data_hash
    for name, images in by_class(plain, "train").items():
        for turn in range(4):
            assert np.array_equal(rows[f"{name}/rot{90 * turn:03d}"], np.rot90(images, turn, (1, 2)))


@pytest.mark.parametrize("rotations", [1, 4])
def test_reading_any_rows_from_many_threads(rotations, tmp_path):
    write_arrays(tmp_path / "set", PICTURES, rotations=rotations, shard_images=5)
    split = open_dataset(str(tmp_path / "set")).decoded("train", size=SIDE, channels=3)
    whole = split.read(np.arange(len(split)))
    assert whole.flags.writeable and whole.shape == (18 * rotations, *split.shape)
    picks = [np.random.default_rng(n).integers(len(split), size=n) for n in range(40)]
    with ThreadPoolExecutor(4) as threads:
        assert all(
            np.array_equal(x, whole[p]) for p, x in zip(picks, threads.map(split.read, picks), strict=True)
        )
    for row in (-1, len(split)):
        with pytest.raises(IndexError):
            split.read(np.array([row]))


def test_the_hash_follows_pixels_classes_and_splits(tmp_path):
    def data_hash(splits):
        return write_arrays(tmp_path / "set", splits, overwrite=True).data_hash

    dimmed, regrouped = pictures(), pictures()
    dimmed["val"]["va0"][0, 0, 0, 0] ^= 1
    a, b = regrouped["val"].values()
    a[0], b[0] = b[0].copy(), a[0].copy()
    swapped = {**pictures(), "val": pictures()["test"], "test": pictures()["val"]}
    assert len({data_hash(splits) for splits in (pictures(), dimmed, regrouped, swapped)}) == 4


@pytest.mark.parametrize("damage", ["missing", "cut short", "altered"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_bad_shard_is_named(damage, cached, folder, two_workers):
    dataset = open_dataset(str(folder))
    if cached:
        all_rows(dataset, "train")
    shard = sorted(folder.glob("train-*.tar"))[1]
    content = shard.read_bytes()
    shard.write_bytes(content[:2048] if damage == "cut short" else content[:600] + b"?" + content[601:])
    if damage == "missing":
        shard.unlink()
    dataset.verify(["val", "test"])
    with pytest.raises(UserError, match=f"{shard.name} is {damage}"):
        dataset.verify(["train"], whole=damage == "altered")
    if not cached:
        with pytest.raises(UserError, match=f"{shard.name} is {damage}"):
            all_rows(dataset, "train")


def test_the_cache_is_reused_and_mended(folder, cache):
    dataset = open_dataset(str(folder))
    expected = all_rows(dataset, "train")
    flipped, cut, gone, sound = cache.rglob("*.raw")
    inode = sound.stat().st_ino
    flipped.write_bytes(bytes([flipped.read_bytes()[0] ^ 1]) + flipped.read_bytes()[1:])
    cut.write_bytes(cut.read_bytes()[:50])
    gone.unlink()
    assert np.array_equal(all_rows(dataset, "train"), expected)
    assert sound.stat().st_ino == inode
    assert not np.array_equal(
        *(all_rows(dataset, "train", 5, interpolation=i) for i in ("bilinear", "bicubic"))
    )


RANK = """
import os, sys
from pathlib import Path
from dist_msml.data import synthetic
from dist_msml.data.dataset import open_dataset
from tests.data.layouts import all_rows, put

def log_calls(module, name):
    function = getattr(module, name)

    def logged(*args, **kwargs):
        with open(Path(sys.argv[1], "log"), "a") as log:
            print(name, file=log)
        return function(*args, **kwargs)

    setattr(module, name, logged)

synthetic.CLASSES = {"train": 45}
log_calls(synthetic, "write_arrays")
rows = all_rows(open_dataset("synthetic"), "train", 28, 1)
put(Path(sys.argv[1], "seen", str(os.getpid())), rows.tobytes())
"""


def test_ranks_share_the_work_of_a_first_start(tmp_path, cache, monkeypatch, pytestconfig):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")  # one core for each, and so no workers
    command = [sys.executable, "-c", RANK, tmp_path]
    ranks = [subprocess.Popen(command, cwd=pytestconfig.rootpath) for _ in range(8)]
    assert [process.wait() for process in ranks] == [0] * 8
    assert (tmp_path / "log").read_text().split() == ["write_arrays"]
    # Each image is in the cache once, with its offset and its checksum.
    assert sum(path.stat().st_size for path in cache.rglob("*.raw")) == 45 * 20 * (28 * 28 + 16)
    assert len({path.read_bytes() for path in (tmp_path / "seen").iterdir()}) == 1


def test_synthetic_glyphs_repeat_and_are_hard_for_raw_pixels(cache):
    dataset = open_dataset("synthetic")
    assert dataset.synthetic and [len(dataset.classes(s)) for s in dataset.splits] == [160, 40, 40]
    next(cache.rglob("val-*.tar")).unlink()
    again = open_dataset("synthetic")
    again.verify(again.splits)
    assert again.data_hash == dataset.data_hash
    glyphs = all_rows(dataset, "test", 28, 1).reshape(8, 5, 20, -1).astype(np.float32)
    distances = np.square(glyphs[:, :, 1:, None] - glyphs[:, None, None, :, 0]).sum(-1)
    assert 0.3 < (distances.argmin(-1) == np.arange(5)[:, None]).mean() < 0.65


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format_version=3), "format version 3.*Upgrade"),
        (lambda m: m["splits"]["test"]["classes"][0].update(name="tr0"), "'tr0' is in two splits"),
        (lambda m: m["splits"].update(test=m["splits"]["val"]), "in two splits"),
        (lambda m: m["splits"]["train"]["classes"].reverse(), "do not match its data_hash"),
        (lambda m: m["splits"]["train"]["shards"].reverse(), "out of order"),
        (lambda m: m["splits"]["train"]["shards"].pop(), "18 images and its shards 15"),
        (lambda m: m["splits"]["val"]["shards"][0].update(file="pipe:cat val-0.tar"), "shards.0.file"),
        (lambda m: m["splits"]["val"]["shards"][0].update(file="../val-0.tar"), "shards.0.file"),
        (lambda m: m.clear(), "not the manifest"),
    ],
)
def test_a_bad_manifest_is_refused(edit, message, folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    edit(manifest)
    put(folder / "manifest.json", json.dumps(manifest))
    with pytest.raises(UserError, match=message):
        open_dataset(str(folder))


def test_an_unprepared_folder_gets_the_command(tmp_path):
    with pytest.raises(UserError, match=f"python -m dist_msml.prepare {tmp_path} --out"):
        open_dataset(str(tmp_path))
    with pytest.raises(UserError, match=r"python -m dist_msml\.prepare SOURCE --out"):
        open_dataset(str(tmp_path / "omniglot"))


def test_format_version_1_keeps_opening(tmp_path):
    """A set of one 2x2 image, spelt out without the writer. Do not update this to follow a new format."""
    png = bytes.fromhex(
        "89504e470d0a1a0a0000000d494844520000000200000002080000000057dd52f8000000"
        "0e49444154789c63646464616204000026000b8e60e7410000000049454e44ae426082"
    )
    shard = put_tar(
        tmp_path / "v1/test-0-000000.tar", [("test_0.png", png), ("test_0.cls", b"0")]
    ).read_bytes()
    pixels = "1a0f94df3b22cd5adf046d2c395f5be57c92ca22616e4ecc6183838de855523c"
    manifest = {
        "format_version": 1,
        "name": "old",
        "synthetic": False,
        "rotations": 4,
        "shorter_side": 512,
        "data_hash": "06548f2d8550eb772a63e51bd5479bd416f31f198aedea101b24c975f0bddee8",
        "splits": {
            "test": {
                "classes": [{"name": "a", "count": 1, "hash": pixels}],
                "shards": [
                    {
                        "file": "test-0-000000.tar",
                        "count": 1,
                        "bytes": len(shard),
                        "sha256": hashlib.sha256(shard).hexdigest(),
                    }
                ],
            }
        },
    }
    put(tmp_path / "v1/manifest.json", json.dumps(manifest))
    dataset = open_dataset(str(tmp_path / "v1"))
    dataset.verify(["test"])
    assert [c.name for c in dataset.classes("test")] == ["a/rot000", "a/rot090", "a/rot180", "a/rot270"]
    assert all_rows(dataset, "test", 2, 1).reshape(4, 4)[:2].tolist() == [[1, 2, 3, 4], [2, 4, 1, 3]]
    today = write_arrays(tmp_path / "new", {"test": {"a": np.uint8([[[1, 2], [3, 4]]])}}, rotations=4)
    assert today.data_hash == dataset.data_hash
