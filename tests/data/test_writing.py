import io
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

from dist_msml.data import inventory, writer
from tests.data import layouts
from tests.data.layouts import all_rows, contents, pictures, put


@pytest.fixture
def source(tmp_path):
    return layouts.split_folders(tmp_path / "source", pictures())


def test_the_command_gives_the_same_bytes_again_and_needs_no_torch(source, tmp_path, prepare):
    prepare(source, out=tmp_path / "first")
    for path in source.rglob("*.png"):
        os.utime(path.rename(path.with_stem(str(9 - int(path.stem)))), (1, 1))
    script = "import sys; from dist_msml.prepare import main; main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, source, "--out", tmp_path / "second"], check=True)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_shards_are_ordinary_webdataset(source, tmp_path, prepare):
    import webdataset

    dataset = prepare(source, out=tmp_path / "out")
    shards = [str(path) for path in (tmp_path / "out").glob("val-*.tar")]
    samples = list(webdataset.WebDataset(shards, shardshuffle=False))
    assert [int(sample["cls"]) for sample in samples] == [4, 4, 4, 5, 5, 5]
    assert np.array_equal(
        [Image.open(io.BytesIO(sample["png"])) for sample in samples], all_rows(dataset, "val")
    )


def test_another_set_is_replaced_only_when_asked(source, tmp_path, prepare):
    out = put(tmp_path / "out" / "notes.txt", "mine").parent
    prepare(source, out=out)
    before = contents(out)
    next(out.glob("val-*.tar")).write_bytes(b"damaged")
    prepare(source, out=out)
    assert contents(out) == before
    other = layouts.split_folders(tmp_path / "other", pictures(seed=1))
    with pytest.raises(SystemExit, match="--overwrite"):
        prepare(other, out=out)
    assert contents(out) == before
    prepare(other, "--overwrite", out=out).verify(["train", "val", "test"])
    assert contents(out).keys() & before.keys() == {"manifest.json", "notes.txt"}


@pytest.mark.parametrize("step", ["_write_shard", "write_text"])
def test_a_full_disk_harms_no_existing_shards(step, source, tmp_path, prepare, refused, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    prepare(source, out=tmp_path / "out")
    before = contents(tmp_path / "out")
    monkeypatch.setattr(writer, step, fail)
    other = layouts.split_folders(tmp_path / "other", pictures(seed=1))
    with pytest.raises(SystemExit, match="No space left"):
        prepare(other, "--overwrite", out=tmp_path / "out")
    assert contents(tmp_path / "out") == before
    assert f"cannot write to {tmp_path}/never/made: No space left" in refused(other)


def test_running_out_of_memory_blames_no_image(source, refused, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(inventory, "store", fail)
    message = refused(source, "--skip-unreadable")
    assert "ran out of memory" in message and ".png" not in message


def test_shards_are_the_bytes_that_tarfile_writes(source, tmp_path, prepare):
    prepare(source, out=tmp_path / "out")
    shard, again = next((tmp_path / "out").glob("train-*.tar")), io.BytesIO()
    with (
        tarfile.open(shard) as ours,
        tarfile.open(fileobj=again, mode="w", format=tarfile.USTAR_FORMAT) as tar,
    ):
        for member in ours:
            fresh = tarfile.TarInfo(member.name)
            fresh.size = member.size
            tar.addfile(fresh, ours.extractfile(member))
    assert again.getvalue() == shard.read_bytes()


def test_one_writer_at_a_time(source, tmp_path, prepare):
    with writer.staging(tmp_path / "out") as spool:
        with pytest.raises(SystemExit, match="another process is preparing"):
            prepare(source, out=tmp_path / "out")
        assert spool.add("a", b"still here").read() == b"still here"


def test_another_tools_manifest_is_not_replaced(source, tmp_path, prepare):
    theirs = put(tmp_path / "out" / "manifest.json", "{}")
    with pytest.raises(SystemExit, match="Choose another --out"):
        prepare(source, out=theirs.parent)
    assert contents(theirs.parent) == {"manifest.json": b"{}"}
