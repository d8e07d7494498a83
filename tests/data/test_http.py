import hashlib
from dataclasses import replace

import numpy as np
import pytest

from dist_msml.core.errors import UserError
from dist_msml.data.dataset import open_dataset
from dist_msml.data.writer import write_arrays
from dist_msml.importers.benchmarks import benchmark, mini_imagenet
from tests.data import layouts
from tests.data.layouts import all_rows, pictures


@pytest.fixture
def shard(server):
    return write_arrays(server.root / "set", pictures(), shard_images=5).splits["train"].shards[1].file


def test_shards_come_through_faults_and_are_fetched_once(server, shard, cache):
    server.faults = {"manifest.json": [503], shard: ["cut", "page"]}
    expected = all_rows(open_dataset(str(server.root / "set")), "train", 5)
    for _ in range(2):
        dataset = open_dataset(f"{server.url}/set/?token=1")
        dataset.verify(dataset.splits, whole=True)
        assert np.array_equal(all_rows(dataset, "train", 5), expected)
    assert server.hits[shard] == 3
    next(cache.rglob(shard)).write_bytes(b"damaged")
    dataset.verify(["train"], whole=True)
    assert server.hits[shard] == 4


def test_decoding_fetches_what_it_needs(server, shard):
    assert len(all_rows(open_dataset(f"{server.url}/set/manifest.json"), "train")) == 12
    assert not any(name.startswith("test") for name in server.hits)


@pytest.mark.parametrize(
    ("fault", "cause"), [(404, "HTTP 404"), (500, "HTTP 500"), ("cut", "cut short"), ("page", "web page")]
)
def test_a_shard_that_stays_bad_is_named(fault, cause, server, shard, cache):
    server.faults = {shard: [fault] * 9}
    with pytest.raises(UserError, match=f"{shard}.*{cause}") as error:
        open_dataset(f"{server.url}/set?token=secret").verify(["train"], whole=True)
    assert "secret" not in str(error.value)
    assert server.hits[shard] == (1 if fault == 404 else 3)
    assert [path.name for path in cache.rglob(f"*{shard}*") if path.suffix != ".lock"] == []


@pytest.fixture
def mirror(server, monkeypatch, tmp_path):
    """mini-imagenet's addresses, pointed at the test's server."""
    files = list(layouts.cache_pickles(server.root, pictures()).iterdir())
    addresses = {f"{server.url}/{file.name}": hashlib.md5(file.read_bytes()).hexdigest() for file in files}
    small = replace(mini_imagenet.BENCHMARK, files=addresses, sizes=(4, 2, 3), place=benchmark.as_given)
    monkeypatch.setattr(mini_imagenet, "BENCHMARK", small)
    monkeypatch.chdir(tmp_path)
    return server


def test_a_set_is_downloaded_by_name_once(mirror, prepare, tmp_path):
    for _ in range(2):
        dataset = prepare("mini-imagenet", out=tmp_path / "mini-imagenet")
        assert "non-commercial" in dataset.printed
    assert dataset.data_hash == prepare(mirror.root).data_hash
    assert list(mirror.hits.values()) == [1, 1, 1]


@pytest.mark.parametrize(("fault", "cause"), [("page", "web page"), ("cut", "cut short"), ("short", "MD5")])
def test_a_failed_download_is_named_and_not_kept(fault, cause, mirror, refused, prepare, cache):
    name = "mini-imagenet-cache-test.pkl"
    mirror.faults = {name: [fault] * 3}
    message = refused("mini-imagenet")
    assert name in message and cause in message
    assert [path.name for path in cache.rglob(f"*{name}*") if path.suffix != ".lock"] == []
    assert prepare("mini-imagenet").splits == ["train", "val", "test"]
