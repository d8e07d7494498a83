import base64
import html
import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from dist_msml.data.dataset import open_dataset
from dist_msml.report import main
from dist_msml.reporting.runs import read_runs
from dist_msml.reporting.sweep import find_sweep
from dist_msml.reporting.table import tabulate, to_latex, to_markdown
from dist_msml.runs.folder import RunFolder, read_json, write_json
from dist_msml.settings.recipes import to_yaml


@pytest.fixture
def variant(trained, tmp_path):
    """Copies a real run, with other settings, episodes and results."""

    def copy(name, *overrides, episodes=None, **results):
        folder = RunFolder(shutil.copytree(trained(), tmp_path / "runs" / name))
        folder.config.write_text(to_yaml(folder.settings(overrides).model_dump()), encoding="utf-8")
        write_json(folder.results, read_json(folder.results) | results)
        if episodes:
            write_json(folder.episodes, {"accuracy": episodes})
        return folder.path

    return copy


def rows_of(*folders):
    header, *rows = tabulate(read_runs(folders))
    return [dict(zip(header, row, strict=True)) for row in rows]


def plot_texts(page):
    plots = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return [set(ElementTree.fromstring(base64.b64decode(plot)).itertext()) for plot in plots]


def test_the_page_has_every_part_and_loads_nothing(variant, tmp_path):
    name = "<script>_$x^2$ & 猫"
    runs = [
        variant(name, "data.path=/moved/away"),
        variant("b", "method.step_size=0.5", outside_data="<i>web"),
    ]
    main([*map(str, runs), "--out", str(tmp_path / "out" / "r.html")])
    page = (tmp_path / "out" / "r.html").read_text(encoding="utf-8")
    for part in ("Meta-training loss", "Validation accuracy", "against inner step", "from the manifold"):
        assert part in page
    assert "Accuracy against method.step_size" in page
    assert page.count("data:image/jpeg") == 2 * 5 * (1 + 3)
    assert html.escape(name) in page and "<script" not in page and "<i>" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert any("inner step" in texts for texts in plot_texts(page))
    accuracy = f"{read_json(runs[0] / 'results.json')['accuracy']:.2f}"
    assert all(accuracy in (tmp_path / "out" / f"r.{kind}").read_text("utf-8") for kind in ("md", "tex"))


@pytest.mark.parametrize("overrides", [(), ("model.norm=batch", "method.head_start=learned")])
def test_the_sample_is_the_first_scored_episode(trained, overrides):
    folder = RunFolder(trained(*overrides))
    sample, first = read_json(folder.sample), read_json(folder.episodes)["accuracy"][0]
    shown = [query["guess"] == truth for truth, way in enumerate(sample["ways"]) for query in way["queries"]]
    assert 100 * np.mean(shown) == pytest.approx(first, abs=1e-3)
    assert sample["correct"] == sum(shown)
    assert (
        len(set(sample["names"]) & {entry.name for entry in open_dataset("synthetic").classes("test")}) == 5
    )


def test_differences_are_paired_on_the_same_episodes_only(variant):
    others = {"data_hash": "0" * 64, "split": "val", "ways": 4, "shots": 2, "queries": 9, "episode_seed": 1}
    rows = rows_of(
        variant("base", episodes=[10, 50, 90]),
        variant("same", episodes=[11, 52, 93]),
        variant("longer", episodes=[9, 49, 89, 0]),
        *(variant(key, episodes=[1, 2, 3], **{key: value}) for key, value in others.items()),
    )
    assert [(row["Paired difference"], row["Against"]) for row in rows] == [
        ("", ""),
        (f"+2.00 ± {1.96 / 3**0.5:.2f}", "base"),
        ("-1.00 ± 0.00", "base (first 3 episodes)"),
        *[("", "")] * len(others),
    ]


def test_an_unfinished_run_keeps_its_curves(variant, tmp_path, capsys):
    going, fresh = RunFolder(variant("going")), RunFolder(variant("fresh"))
    for file in (going.results, fresh.results, fresh.metrics):
        file.unlink()
    going.metrics.write_text(going.metrics.read_text() + '{"phase": "tr')
    main([str(tmp_path / "runs"), "--out", str(tmp_path)])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Meta-training loss" in page and "has logged no step" in page and "cut or damaged" in page
    assert "going: Unfinished: it has reached train step 2" in capsys.readouterr().err


def test_the_swept_setting_is_found_and_seeds_share_a_line(variant):
    runs = read_runs(
        [
            variant(
                f"{shots}-{weight}-{seed}", f"episode.shots={shots}", f"method.prior_weight={weight}", seed
            )
            for shots in (1, 5)
            for weight in (0.9, 1.0, 1.1)
            for seed in ("seed=0", "seed=1")
        ]
    )
    sweep = find_sweep(runs)
    assert sweep.key == "method.prior_weight"
    assert {label: len(line) for label, line in sweep.lines.items()} == {
        "episode.shots=1": 6,
        "episode.shots=5": 6,
    }
    assert len(find_sweep(runs, "episode.shots").lines) == 3
    assert find_sweep(runs[:1]) is None
    header, first, *_ = tabulate(runs)
    assert {"method.prior_weight": "0.9", "seed": "0"}.items() <= dict(
        zip(header, first, strict=True)
    ).items()


def test_a_plot_shows_users_text_as_it_is(variant, tmp_path):
    names = ["$a_$.py:<A>", "_b&.py:B"]
    for index, name in enumerate(names):
        variant(f"run{index}", f"method.name={name}")
    main([str(tmp_path / "runs"), "--out", str(tmp_path / "r.html"), "--no-images"])
    assert set(names) <= set(ElementTree.parse(tmp_path / "r.svg").getroot().itertext())
    assert "image/jpeg" not in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_tables_keep_users_text_as_text():
    table = [["Run", "Paired difference"], ["[a]_b|c*\n<d> 5% \\x msml_mini --", "-1.00 ± 0.10"]]
    assert to_markdown(table).splitlines()[2] == (
        r"| \[a\]\_b\|c\* \<d\> 5% \\x msml_mini -- | -1.00 ± 0.10 |"
    )
    assert to_latex(table).splitlines()[4] == (
        r"{[}a]\_b\textbar{}c{*} \textless{}d\textgreater{} 5\% \textbackslash{}x msml\_mini -{}- "
        r"& $-$1.00 $\pm$ 0.10 \\"
    )


def test_runs_of_one_name_are_told_apart(variant):
    one, other = variant("x/run"), variant("y/run")
    assert [row["Run"] for row in rows_of(one, other, one / ".." / "run")] == ["x/run", "y/run"]


def test_only_an_earlier_report_is_replaced(variant, tmp_path):
    run = RunFolder(variant("a"))
    run.metrics.unlink()
    words = [str(run.path), "--out", str(tmp_path / "paper.html")]
    (tmp_path / "paper.tex").write_text("my paper")
    with pytest.raises(SystemExit, match=r"paper\.tex exists"):
        main(words)
    assert (tmp_path / "paper.tex").read_text() == "my paper" and not (tmp_path / "paper.html").exists()
    (tmp_path / "paper.tex").unlink()
    main(words)
    run.results.write_text(json.dumps(read_json(run.results) | {"accuracy": 12.345678}))
    main(words)
    assert "12.35" in (tmp_path / "paper.tex").read_text()


def test_mistakes_are_named(variant, tmp_path):
    run, out = str(variant("a")), ["--out", str(tmp_path / "r.html")]
    (tmp_path / "empty").mkdir()
    for words, message in (
        ([str(tmp_path / "gone"), *out], "no run folder"),
        ([str(tmp_path / "empty"), *out], "no config.yaml"),
        ([run, "--against", "train.lr", *out], "differ in no setting"),
        ([run, "--out", str(tmp_path / "r.pdf")], "ending in .html"),
    ):
        with pytest.raises(SystemExit, match=message):
            main(words)


def test_runs_are_found_at_any_depth(variant, tmp_path):
    variant("alone")
    variant("array/seed-0")
    assert [run.name for run in read_runs([tmp_path / "runs"])] == ["alone", "seed-0"]
