"""`dist-msml compare`"""

import csv
import io
import json
import shutil
from contextlib import redirect_stdout

import numpy as np
import pytest

import dist_msml
from dist_msml.compare import main
from dist_msml.data.synthetic import draw_class
from dist_msml.data.writer import write_arrays
from dist_msml.evaluation.scoring import Scorer
from dist_msml.evaluation.tuning import draw_trials
from dist_msml.methods import resolve
from dist_msml.reporting.literature import published
from dist_msml.settings.recipes import overridden
from tests.support import ROOT, run_command, torchrun

PLUGIN = f"{ROOT}/tests/usage/plugins.py:CentredOnQueries"
OPTIONS = ["eval.val_episodes=8", "--methods", f"logistic,soft-kmeans,{PLUGIN}", "--trials=3", "--shots=1,2"]


def compare(out, *words):
    """The lines of table.csv."""
    with redirect_stdout(io.StringIO()) as printed:
        main([*map(str, words), f"--out={out}"])
    assert (out / "table.md").read_text().startswith(printed.getvalue())
    return list(csv.DictReader(io.StringIO((out / "table.csv").read_text())))


def line(lines, method, shots=1):
    (found,) = (row for row in lines if (row["method"], row["shots"]) == (method, str(shots)))
    return found


def episodes(run):
    return np.array(json.loads((run / "episodes.json").read_text())["accuracy"])


@pytest.fixture(scope="module")
def table(trained, tmp_path_factory):
    """The folder, the lines, and the (method, split, shots) of each scoring."""
    run, out, calls, score = trained(), tmp_path_factory.mktemp("table"), [], Scorer.score

    def noted(scorer, method):
        calls.append((method.settings.name, scorer.which.split, scorer.shape.shots))
        return score(scorer, method)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scorer, "score", noted)
        return out, compare(out, run, *OPTIONS), calls


def test_methods_get_equal_trials_and_one_test_each(table):
    for method in ("msml", "logistic", "soft-kmeans"):
        for shots in (1, 2):
            splits = [call[1] for call in table[2] if (call[0], call[2]) == (method, shots)]
            assert splits == ["val"] * 3 + ["test"]


def test_a_cell_is_what_evaluate_gives_with_the_best_trial(trained, table):
    cell, head = line(table[1], "soft-kmeans", 2), ["method.name=soft-kmeans", "episode.shots=2"]
    tested = dist_msml.score(trained(), *head, *cell["settings"].split())
    assert (float(cell["accuracy"]), float(cell["ci95"])) == (
        round(tested.accuracy, 4),
        round(tested.ci95, 4),
    )
    method = dist_msml.methods.METHODS["soft-kmeans"]
    start = {f"method.{key}": value for key, value in method.settings_type()}
    tried = [
        dist_msml.score(trained(), *head, "eval.split=val", "eval.episodes=8", *words).accuracy
        for trial in draw_trials(method.search_space, start, 3)
        for words in [[f"{key}={value}" for key, value in trial.items()]]
    ]
    assert float(cell["val_accuracy"]) == round(max(tried), 4) and len(set(tried)) > 1


def test_transductive_rows_stand_apart_in_every_format(table):
    words = ["synthetic: inductive", "logistic", "synthetic: transductive", "soft-kmeans", "CentredOnQueries"]
    for name in ("table.md", "table.tex", "report.html"):
        text = (table[0] / name).read_text()
        assert sorted(words, key=text.index) == words
        assert f"{float(line(table[1], 'logistic')['accuracy']):.2f}" in text


def test_a_comparison_resumes_and_two_ranks_give_the_same_table(trained, table, tmp_path, capsys):
    out = shutil.copytree(table[0], tmp_path / "copy")
    gone, damaged, *rest = sorted((out / "scores").iterdir())
    gone.unlink()
    damaged.write_bytes(damaged.read_bytes()[:-3])
    assert compare(out, trained(), *OPTIONS) == table[1]
    assert f"{len(rest)} of {len(rest) + 2} scores were taken" in capsys.readouterr().err
    shutil.rmtree(out / "scores")
    done = run_command(torchrun(2, "-m", "dist_msml.compare", trained(), *OPTIONS, f"--out={out}"))
    assert done.stdout.count("| Method |") == 1
    assert (out / "table.csv").read_text() == (table[0] / "table.csv").read_text()


def test_seeds_share_a_row_and_differences_are_paired(trained, tmp_path):
    seeds, other = [trained(), trained("seed=1")], trained("method.geometry=euclidean")
    joined, alone = compare(tmp_path, *seeds, other, "--trials=1")
    assert (joined["method"], alone["method"]) == ("msml (geometry=stiefel)", "msml (geometry=euclidean)")
    ours = np.stack([episodes(run) for run in seeds])
    gains = episodes(other) - ours.mean(0)
    found = [joined["accuracy"], joined["seed_sd"], alone["difference"], alone["difference_ci95"]]
    expected = [ours.mean(), ours.mean(1).std(ddof=1), gains.mean(), 1.96 * gains.std(ddof=1) / 20**0.5]
    assert [*map(float, found)] == pytest.approx(expected, abs=1e-3)


def test_named_rows_and_uneven_queries(trained, tmp_path):
    second, name = trained("method.geometry=euclidean"), "=<b>mine"
    rows = ["--row", name, second, "--row", "lazy", "method.name=soft-kmeans", "method.steps=0"]
    lines = compare(tmp_path, trained(), "--trials=1", "--query-dirichlet=even,2", "--against=lazy", *rows)
    assert [(row["method"], row["query_dirichlet"]) for row in lines] == [
        (method, queries)
        for queries in ("", "2.0")
        for method in ("msml (geometry=stiefel)", f"'{name}", "lazy")
    ]
    uneven = dist_msml.score(
        trained(), "method.name=soft-kmeans", "method.steps=0", "episode.query_dirichlet=2"
    )
    assert float(lines[-1]["accuracy"]) == round(uneven.accuracy, 4)
    assert float(lines[1]["accuracy"]) == pytest.approx(episodes(second).mean(), abs=1e-3)
    assert lines[0]["against"].startswith("lazy") and name not in (tmp_path / "report.html").read_text()
    assert "uneven queries (Dirichlet 2): transductive" in (tmp_path / "table.md").read_text()


def test_another_data_set_and_an_episode_file(trained, tmp_path):
    def prepared(name, number):
        splits = {
            split: {f"{name}-{split}-{i}": draw_class([seed, i]) for i in range(5)}
            for split, seed in (("train", 8), ("test", number))
        }
        write_arrays(tmp_path / name, splits, name=name)
        return tmp_path / name

    new, file = prepared("new", 9), tmp_path / "episodes.json"
    drawn = dist_msml.score(trained(), f"data.path={new}", "method.name=simpleshot", save_episodes=file)
    lines = compare(
        tmp_path, trained(), "--methods=simpleshot", "--trials=1", "--data", new, "--episodes", file
    )
    assert float(line(lines, "simpleshot")["accuracy"]) == round(drawn.accuracy, 4)
    (tuned,) = compare(tmp_path, trained(), "--trials=2", "--data", new)
    assert (tuned["data"], tuned["tuned_on"]) == ("new", "synthetic")
    with pytest.raises(SystemExit, match="would not be a few-shot result"):
        compare(tmp_path, trained(), "--data", prepared("seen", 0))


def test_a_head_is_scored_once_on_a_shared_backbone(trained, tmp_path):
    same = shutil.copytree(trained(), tmp_path / "same")
    lines = compare(tmp_path, trained(), same, "--methods=logistic", "--trials=1")
    assert [row["method"] for row in lines] == ["msml", "logistic", "msml"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--methods=tin"], "tin is none of"),
        (["--shots=x"], "episode.shots"),
        (["--shots=19"], "a task needs 22 images"),
        (["--shots=1", "episode.shots=5"], "give either"),
        (["--against=tim"], "is none of msml"),
        (["method.alpha=2"], "none of these methods has"),
        (["--row", "a", "episode.shots=5"], "the same for all rows"),
        (["--row", "method.name=tim"], "name first"),
        (["--methods=feat"], "random until it is meta-trained"),
    ],
)
def test_mistakes_are_named_before_any_work(trained, tmp_path, words, message):
    with pytest.raises(SystemExit, match=message):
        compare(tmp_path / "out", trained(), *words)
    assert not (tmp_path / "out").exists()


def test_a_users_table_is_not_replaced(trained, tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    with pytest.raises(SystemExit, match="choose another --out"):
        compare(tmp_path, trained())
    assert (tmp_path / "table.csv").read_text() == "mine"


def test_a_published_figure_needs_its_benchmark_and_protocol():
    def figure(benchmark, *words):
        settings = resolve(overridden({"method.name": "tim"}, words))
        return published(benchmark, settings.method, settings.episode)

    assert figure("mini-imagenet") == (74.3, "ResNet-12")
    assert figure("mini-imagenet", "episode.shots=5", "episode.query_dirichlet=2") == (79.8, "ResNet-18")
    assert not (figure(None) or figure("mini-imagenet", "episode.ways=10") or figure("cifar-fs"))
