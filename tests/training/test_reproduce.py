"""The tables of results."""

import json

import numpy as np
import pytest

from dist_msml.cli import main
from dist_msml.reporting.published import TABLES
from dist_msml.reporting.reproduction import plan_runs
from dist_msml.settings.identity import differences
from tests.support import TINY

SMALL = [*TINY, "data.path=synthetic", "data.resize=16", "model.backbone=conv4", "pretrain.scale=1"]


def cells(text):
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


@pytest.mark.parametrize("table", TABLES)
def test_rows_differ_and_are_compared_on_the_same_episodes(table):
    planned = plan_runs(table, [], [])
    by_name = {row.name: settings for row, settings in planned.items()}
    assert len(by_name) == len(TABLES[table].rows)
    for place, (row, settings) in enumerate(planned.items()):
        assert all(differences(other, settings) for other in list(planned.values())[:place])
        if row.against:
            assert (by_name[row.against].episode, by_name[row.against].eval) == (
                settings.episode,
                settings.eval,
            )
        if row.backbone:
            assert row.backbone in list(by_name)[:place]
            assert settings.pretrain.reuse == by_name[row.backbone].run.dir


def test_a_table_pretrains_once_and_runs_only_what_is_missing(tmp_path, capsys):
    command = ["reproduce", "mini-cpu", *SMALL, f"run.dir={tmp_path}", "--only", "msml-1shot"]
    main(command)
    first = cells(capsys.readouterr().out)
    assert list(first) == ["pretrained-1shot", "msml-1shot"]
    main([*command, "--only", "no-sti*"])
    output = capsys.readouterr()
    assert output.err.count("has finished already") == 2
    assert [path.parent.name for path in tmp_path.glob("*/pretrained.safetensors")] == ["pretrained-1shot"]
    table = cells(output.out)
    assert table["msml-1shot"]["Accuracy (%)"] == first["msml-1shot"]["Accuracy (%)"]
    full, ablated = (
        np.array(json.loads((tmp_path / name / "episodes.json").read_text())["accuracy"])
        for name in ("msml-1shot", "no-stiefel-1shot")
    )
    assert table["no-stiefel-1shot"]["Paired difference"].startswith(f"{(ablated - full).mean():+.2f} ±")


def test_a_row_stands_beside_its_published_figure(tmp_path, capsys):
    brief = ["data.path=synthetic", "model.options.width=8", "train.steps=1", "train.tasks_per_step=1"]
    brief += ["eval.episodes=3", "wandb.mode=disabled", "method.prior_weight=1.2", f"run.dir={tmp_path}"]
    main(["reproduce", "omniglot", "--only", "0.8-5way_1shot", *brief])
    (row,) = cells(capsys.readouterr().out).values()
    assert (row["Published"], row["Notes"]) == ("97.55", "transductive, synthetic data")
    assert "prior_weight: 0.8" in (tmp_path / "0.8-5way_1shot" / "config.yaml").read_text()


def test_an_unknown_row_is_refused_with_the_names():
    with pytest.raises(SystemExit, match=r"no row of omniglot matches 'plane'.*plain-5way_1shot"):
        main(["reproduce", "omniglot", "--only", "plane"])
