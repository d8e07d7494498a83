import itertools
import threading
from collections import Counter

import numpy as np
import pytest
import torch

from dist_msml.core.errors import UserError
from dist_msml.data.dataset import open_dataset
from dist_msml.data.writer import write_arrays
from tests.data import layouts
from tests.data.layouts import SIDE, all_rows, contents, pictures
from tests.data.pools import pool_of, until_workers_read
from tests.data.s3 import s3_server
from tests.support import assert_same_weights, tiny_run

URL = "s3://sets/mine"


@pytest.fixture(scope="module")
def running():
    with s3_server() as server:
        yield server


@pytest.fixture
def s3(running):
    running.fault = lambda name: None
    for file in running.fs.find("sets"):
        running.fs.rm_file(file)
    running.sent.clear()
    return running


@pytest.fixture
def expected(s3, tmp_path, monkeypatch):
    """The training images of the set at URL, which are in no cache."""
    write_arrays(tmp_path / "local", pictures(count=6), shard_images=8)
    s3.fs.put(str(tmp_path / "local"), URL, recursive=True)
    images = all_rows(open_dataset(tmp_path / "local"), "train")
    monkeypatch.setenv("DIST_MSML_CACHE", str(tmp_path / "empty"))
    s3.sent.clear()
    return images


def objects(s3):
    return {file.rpartition("/")[2]: s3.fs.cat_file(file) for file in s3.fs.find("sets")}


def test_a_short_run_fetches_little_of_omniglot_and_equals_the_local_run(
    s3, real_data, prepare, tmp_path, monkeypatch
):
    prepare(*sorted((real_data / "omniglot").glob("*.zip")), out=tmp_path / "omniglot")
    s3.fs.put(str(tmp_path / "omniglot"), URL, recursive=True)
    brief = ["pretrain.epochs=0", "train.steps=2", "eval.episodes=4", "eval.val_episodes=2"]
    streamed = tiny_run(tmp_path / "streamed", f"data.path={URL}", *brief)
    assert sum(size for _, size in s3.sent) < s3.fs.du(URL) / 4
    monkeypatch.setenv("DIST_MSML_CACHE", str(tmp_path / "empty"))
    local = tiny_run(tmp_path / "local", f"data.path={tmp_path / 'omniglot'}", *brief)
    assert_same_weights(tmp_path / "streamed", tmp_path / "local")
    assert (streamed["accuracy"], streamed["data_hash"]) == (local["accuracy"], local["data_hash"])


def test_only_the_images_asked_for_are_fetched_and_only_once(s3, expected):
    for _ in range(2):
        dataset = open_dataset(URL)
        dataset.verify(dataset.splits)
        rows = np.array([5, 1, 2, 5])
        assert np.array_equal(dataset.decoded("train", size=SIDE, channels=3).read(rows), expected[rows])
    fetched = [(name[-4:], size) for name, size in s3.sent if name != "manifest.json"]
    assert [kind for kind, _ in fetched] == [".idx", ".tar", ".tar"]  # Neighbours share a request.
    assert sum(size for _, size in fetched) < 4096


@pytest.mark.parametrize("fault", ["drop", "cut"])
def test_dropped_connections_are_tried_again(fault, s3, expected):
    tries = Counter()
    s3.fault = lambda name: tries.update([name]) or (fault if tries[name] == 1 else None)
    assert np.array_equal(all_rows(open_dataset(URL), "train"), expected)
    assert len(tries) == 7 and min(tries.values()) >= 2


def test_slow_replies_are_awaited_together_and_ahead_of_the_step(s3, expected):
    batches = [np.array(rows) for rows in ([0], [2, 4], [6, 8], [10, 12])]
    together = threading.Barrier(7, timeout=30)  # the six later images, and this test
    requests = itertools.count()

    def slow(name):
        if name.endswith(".tar") and next(requests):
            together.wait()
        return 0.05

    s3.fault = slow
    stream = pool_of(open_dataset(URL)).stream(batches)
    first = next(stream)
    together.wait()
    assert np.array_equal(torch.cat([first, *stream]), expected[np.concatenate(batches)])


@pytest.mark.parametrize("suffix", [".tar", ".idx"])
def test_an_object_that_changes_during_a_run_never_reaches_a_step(suffix, s3, expected):
    pool = pool_of(open_dataset(URL))
    assert np.array_equal(next(pool.stream([np.array([0])])), expected[:1])
    file = sorted(s3.fs.glob(f"{URL}/train-*{suffix}"))[1]
    sound = s3.fs.cat_file(file)
    at = 600 if suffix == ".tar" else 0
    s3.fs.pipe_file(file, sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
    with pytest.raises(UserError, match=f"{file}.* is altered"):
        next(pool.stream([np.array([8])]))
    s3.fs.pipe_file(file, sound)
    assert np.array_equal(next(pool.stream([np.arange(24)])), expected)


def test_missing_and_cut_objects_are_named_before_any_is_read(s3, expected):
    _, gone, cut = sorted(s3.fs.glob(f"{URL}/train-*.tar"))
    s3.fs.pipe_file(cut, s3.fs.cat_file(cut)[:2048])
    s3.sent.clear()
    with pytest.raises(UserError, match=f"{cut} is cut short"):
        open_dataset(URL).verify(["train"])
    s3.fs.rm_file(gone)
    with pytest.raises(UserError, match=f"{gone}.* is missing"):
        open_dataset(URL).verify(["train"])
    assert not any(name.endswith(".tar") for name, _ in s3.sent)
    with pytest.raises(UserError, match="no data set at s3://sets/other"):
        open_dataset("s3://sets/other")
    s3.fault = lambda name: "denied"
    with pytest.raises(UserError, match="Access Denied"):
        open_dataset(URL)


def test_worker_processes_stream_too(s3, expected, two_workers):
    pool = pool_of(open_dataset(URL), cache_gb=0)
    for rows in until_workers_read(pool):
        assert np.array_equal(next(pool.stream([rows], once=True)), expected[rows])


def test_prepare_writes_to_a_bucket_what_it_writes_to_a_folder(s3, prepare, tmp_path, cache):
    source = layouts.split_folders(tmp_path / "source", pictures())
    other = layouts.split_folders(tmp_path / "other", pictures(seed=1))
    prepare(source, out=tmp_path / "local")
    assert f"in {URL}:" in prepare(source, out=URL).printed
    before = objects(s3)
    assert before == contents(tmp_path / "local")
    with pytest.raises(SystemExit, match="--overwrite"):
        prepare(other, out=URL)
    s3.fault = lambda name: "denied" if name.startswith("val-") else None
    with pytest.raises(SystemExit, match=r"cannot upload .*val-.*Access Denied"):
        prepare(other, "--overwrite", out=URL)
    s3.fault = lambda name: None
    assert objects(s3) == before
    prepare(other, "--overwrite", out=URL).verify(["train", "val", "test"], whole=True)
    assert objects(s3).keys() & before.keys() == {"manifest.json"}
    assert not list(cache.glob("uploads/*"))


def test_prepare_makes_no_bucket(s3, prepare, tmp_path):
    source = layouts.split_folders(tmp_path / "source", pictures())
    with pytest.raises(SystemExit, match="create its bucket"):
        prepare(source, out="s3://other/set")
    s3.fs.mkdir("other")
    assert prepare(source, out="s3://other/set").splits == ["train", "val", "test"]
