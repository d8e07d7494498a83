"""`dist_msml.run`, `dist_msml.score`, and episode files."""

import asyncio
import copy
import hashlib
import json
import signal
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dist_msml
from dist_msml import UserError
from dist_msml.data.synthetic import synthetic_folder
from dist_msml.evaluate import main
from tests.support import TINY


def test_run_and_score_do_what_the_commands_do_as_a_notebook_calls_them(tmp_path, capsys):
    words = [*TINY, "pretrain.epochs=0", "train.steps=2"]

    async def cell():
        with torch.no_grad():
            return dist_msml.run("demo", *words, f"run.dir={tmp_path / 'a'}")

    handler, state = signal.getsignal(signal.SIGTERM), torch.get_rng_state()
    result = asyncio.run(cell())
    assert signal.getsignal(signal.SIGTERM) == handler and torch.get_rng_state().equal(state)
    assert vars(result) == json.loads((tmp_path / "a" / "results.json").read_text())
    assert copy.deepcopy(result).run_dir == tmp_path / "a"
    with ThreadPoolExecutor() as threads:
        assert threads.submit(dist_msml.run, "demo", *words, f"run.dir={tmp_path / 'b'}").result() == result
    assert not capsys.readouterr().out
    main([str(result.run_dir), "episode.shots=2"])
    assert json.loads(capsys.readouterr().out) == vars(dist_msml.score(result.run_dir, "episode.shots=2"))
    with pytest.raises(UserError, match="no setting"):
        dist_msml.score(result.run_dir, "episode.shot=2")
    with pytest.raises(UserError, match="an argument of its own"):
        dist_msml.score(result.run_dir, ["episode.shots=2"])
    with pytest.raises(UserError, match="random until it is meta-trained"):
        dist_msml.score(result.run_dir, "method.name=feat")


@pytest.mark.parametrize("concentration", [None, 2])
def test_written_episodes_score_as_they_did(trained, tmp_path, concentration):
    shape = ["episode.shots=2", "eval.seed=5", f"episode.query_dirichlet={concentration}"]
    drawn = dist_msml.score(trained(), *shape, save_episodes=tmp_path / "episodes.json")
    read = dist_msml.score(trained(), episodes=tmp_path / "episodes.json")
    assert (read.accuracy, read.ci95, read.shots) == (drawn.accuracy, drawn.ci95, 2)
    assert read.loss == pytest.approx(drawn.loss, rel=1e-5)
    assert read.episode_seed is None and read.query_dirichlet == concentration


def test_another_code_base_can_find_the_images_and_a_faulty_file_is_refused(trained, tmp_path):
    path = tmp_path / "episodes.json"
    dist_msml.score(trained(), "eval.episodes=3", save_episodes=path)
    good = json.loads(path.read_text())
    for image in good["images"][::10]:
        shard, name = image["file"].split("/", 1)
        with tarfile.open(synthetic_folder() / shard) as archive:
            assert hashlib.sha256(archive.extractfile(name).read()).hexdigest() == image["sha256"]
    support, query = good["episodes"][0].values()
    faults = {
        "holds an image twice": {"episodes": [{"support": support, "query": [support[0], *query[1:]]}]},
        "not in its list": {"episodes": [{"support": support, "query": [10**6]}]},
        "is not 5-way 1-shot": {"episodes": [{"support": support[1:], "query": query}]},
        "does not have 5 x 3 queries": {"episodes": [{"support": support, "query": query[1:]}]},
        "does not fit the data": {"split": "val"},
        "no episode file": {"split": "train"},
    }
    for message, change in faults.items():
        path.write_text(json.dumps(good | change))
        with pytest.raises(UserError, match=message):
            dist_msml.score(trained(), episodes=path)
    with pytest.raises(UserError, match="is not an episode file"):
        dist_msml.score(trained(), save_episodes=path)
    path.write_text(json.dumps(good))
    with pytest.raises(UserError, match=r"leave out episode\.shots=5"):
        dist_msml.score(trained(), "episode.shots=5", episodes=path)
