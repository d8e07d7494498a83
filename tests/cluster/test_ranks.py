"""The same run on any number of ranks."""

import json

import pytest

from dist_msml.data.writer import write_arrays
from tests.cluster.ranks_main import CASES, train_all
from tests.data.layouts import pictures
from tests.support import ROOT, TINY, assert_same_weights, metrics, run_command, torchrun


def with_data(folder):
    write_arrays(folder / "few", pictures(10, 5, 5, count=8))
    return folder


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = with_data(tmp_path_factory.mktemp("alone"))
    train_all(folder)
    return folder


@pytest.fixture(scope="module", params=[2, 3])
def together(request, tmp_path_factory):
    folder = with_data(tmp_path_factory.mktemp("together"))
    run_command(torchrun(request.param, "-m", "tests.cluster.ranks_main", folder), cwd=ROOT)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_more_ranks_give_the_same_run(alone, together, case):
    assert_same_weights(alone / case, together / case, atol=2e-5)
    losses = [[row["loss"] for row in metrics(folder / case)] for folder in (alone, together)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    one, other = (json.loads((folder / case / "results.json").read_text()) for folder in (alone, together))
    assert one["accuracy"] == other["accuracy"]


def test_eight_ranks_train_and_two_evaluate(tmp_path):
    trained = run_command(torchrun(8, "-m", "dist_msml.train", *TINY, f"run.dir={tmp_path}"))
    assert "deals each step's images over the 8 ranks" in trained.stderr and "idle" not in trained.stderr
    assert trained.stderr.count("kernel backend: torch") == 1
    again = json.loads(run_command(torchrun(2, "-m", "dist_msml.evaluate", tmp_path)).stdout)
    assert again["accuracy"] == json.loads((tmp_path / "results.json").read_text())["accuracy"]
