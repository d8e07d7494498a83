import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

from dist_msml.core.errors import UserError
from dist_msml.data import decoded
from dist_msml.data.dataset import open_dataset
from dist_msml.data.writer import write_arrays
from tests.data.layouts import SIDE, all_rows, pictures
from tests.data.pools import pool_of, until_workers_read

RELEASED = Path(__file__).parents[1] / "formats/v1/data"


@pytest.fixture
def folder(server):
    write_arrays(server.root / "set", pictures(count=30), shard_images=10)
    return server.root / "set"


@pytest.fixture
def expected(folder, cache):
    images = all_rows(open_dataset(folder), "train")
    shutil.rmtree(cache)
    return images


@pytest.fixture
def decodes(monkeypatch):
    names, decode = [], decoded.decode_stored
    monkeypatch.setattr(
        decoded, "decode_stored", lambda content, name: names.append(name) or decode(content, name)
    )
    return names


def held(cache):
    return sum(path.stat().st_size for path in cache.glob("*/*/*"))


def test_an_image_is_decoded_when_first_needed_and_never_again(folder, expected, decodes, cache):
    dataset = open_dataset(folder)
    dataset.verify(dataset.splits)
    pool, rows = pool_of(dataset), np.array([[7, 90], [90, 3]])
    assert np.array_equal(next(pool.stream([rows])), expected[rows])
    assert len(decodes) == 3
    for reader in (pool, pool_of(open_dataset(folder))):  # the second as in a later run
        assert np.array_equal(torch.cat(list(reader.stream(np.arange(120).reshape(12, 10)))), expected)
    assert len(decodes) == 120
    shutil.rmtree(cache)
    assert np.array_equal(next(pool.stream([rows])), expected[rows])
    assert len(decodes) == 120


def test_streams_of_one_pool_may_overlap_or_be_abandoned(folder, expected):
    pool, batches = pool_of(open_dataset(folder)), np.random.default_rng(0).integers(120, size=(20, 6))
    next(pool.stream(batches))
    for rows, one, other in zip(batches, pool.stream(batches), pool.stream(batches[::-1]), strict=True):
        assert np.array_equal(one, expected[rows]) and other.shape == one.shape
    assert np.array_equal(next(pool.stream([np.arange(120)])), expected)


@pytest.mark.parametrize("limit", [0, 5000])
@pytest.mark.parametrize("source", ["folder", "ranges", "no ranges"])
def test_readers_share_a_cache_that_stays_within_its_bound(source, limit, server, expected, folder, cache):
    server.ranges = source == "ranges"

    def rank(seed):
        pool = pool_of(open_dataset(folder if source == "folder" else f"{server.url}/set"), limit / 1e9)
        batches = np.random.default_rng(seed).integers(120, size=(6, 5))
        return np.array_equal(torch.stack(list(pool.stream(batches, once=True))), expected[batches])

    with ThreadPoolExecutor(3) as ranks:
        assert all(ranks.map(rank, range(3)))
    assert held(cache) <= limit
    assert held(cache) or not limit or source == "no ranges"


def test_a_lower_bound_removes_what_was_used_longest_ago(folder, decodes, cache):
    dataset = open_dataset(folder)
    all_rows(dataset, "train")
    for path in cache.glob("*/*/*"):
        os.utime(path, (1, 1))
    next(pool_of(dataset).stream([np.arange(10)]))
    limit = held(cache) // 4
    next(pool_of(dataset, limit / 1e9).stream([np.arange(10)]))
    assert held(cache) <= limit and len(decodes) == 120


def test_a_users_files_in_the_cache_folder_are_never_removed(folder, cache):
    own = [cache / name for name in ("shards/birds/train-000.tar", "features/v1/a.raw", "decoded/cats/1.png")]
    for path in own:
        path.parent.mkdir(parents=True)
        path.write_bytes(bytes(10_000))
    next(pool_of(open_dataset(folder), 5_000 / 1e9).stream([np.arange(10)]))
    assert all(path.exists() for path in own)


def test_a_full_cache_disk_does_not_end_a_run(folder, expected, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwritev", full)
    assert np.array_equal(all_rows(open_dataset(folder), "train"), expected)
    assert capsys.readouterr().err.count("No space left") == 1


def test_worker_processes_give_the_same_images_and_errors(folder, expected, two_workers):
    pool = pool_of(open_dataset(folder), cache_gb=0)
    for rows in until_workers_read(pool):
        assert np.array_equal(next(pool.stream([rows], once=True)), expected[rows])
    shard = min(folder.glob("train-*.tar"))
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name} is missing"):
        next(pool.stream([np.arange(5)]))


@pytest.mark.parametrize("fault", ["cut", "page", "whole", 503])
def test_a_range_comes_through_faults(fault, server, folder, expected):
    server.ranges, shard = True, min(folder.glob("train-*.tar")).name
    server.faults = {shard: [fault]}
    split = open_dataset(f"{server.url}/set?token=1").decoded("train", size=SIDE, channels=3)
    assert np.array_equal(split.read([4]), expected[[4]])
    assert {name: hits for name, hits in server.hits.items() if name.endswith(".tar")} == {shard: 2}


@pytest.mark.parametrize("ranges", [False, True])
def test_a_released_set_streams_by_whole_shards(ranges, server, cache):
    server.ranges = ranges
    shutil.copytree(RELEASED, server.root / "old")
    expected = all_rows(open_dataset(RELEASED), "val")
    shutil.rmtree(cache)
    split = open_dataset(f"{server.url}/old").decoded("val", size=SIDE, channels=3)
    assert np.array_equal([split.read([row])[0] for row in range(len(split))], expected)
    assert [(name[:3], hits) for name, hits in server.hits.items() if name != "manifest.json"] == [("val", 1)]


@pytest.mark.parametrize("damage", ["missing", "altered"])
def test_a_bad_index_is_named_and_preparing_again_mends_it(damage, folder, expected):
    index = min(folder.glob("train-*.idx"))
    index.unlink() if damage == "missing" else index.write_bytes(index.read_bytes()[::-1])
    dataset = open_dataset(folder)
    for use in (
        lambda: dataset.verify(["train"], whole=damage == "altered"),
        lambda: all_rows(dataset, "train"),
    ):
        with pytest.raises(UserError, match=f"{index.name} is {damage}"):
            use()
    write_arrays(folder, pictures(count=30), shard_images=10)
    assert np.array_equal(all_rows(open_dataset(folder), "train"), expected)


@pytest.mark.parametrize("protocol", ["file", "memory"])
def test_any_file_system_is_written_and_read(protocol, expected, tmp_path):
    url = f"{protocol}://{tmp_path}/new/set"
    write_arrays(url, pictures(count=30), shard_images=60)
    assert np.array_equal(all_rows(open_dataset(url), "train"), expected)
    open_dataset(url).verify(["val"], whole=True)


def test_an_address_that_cannot_be_used_is_explained(server, tmp_path, prepare):
    fsspec.register_implementation("absent", "no_such_package.FileSystem", True, "Install no-such-package")
    with pytest.raises(UserError, match="Install no-such-package"):
        open_dataset("absent://bucket/set")
    with pytest.raises(UserError, match="Protocol not known: s4"):
        open_dataset("s4://bucket/set")
    with pytest.raises(UserError, match=f"no data set at {server.url}/none") as error:
        open_dataset(server.url.replace("//", "//me:secret@") + "/none?token=secret")
    assert "secret" not in str(error.value)
    with pytest.raises(SystemExit, match="Prepare into a folder"):
        prepare(tmp_path, out=f"{server.url}/set")
