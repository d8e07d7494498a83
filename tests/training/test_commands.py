"""The commands, as a user meets them."""

import os
import subprocess
import sys

import pytest
import torch

from dist_msml import cli
from dist_msml.cli import COMMANDS, main
from tests.support import ROOT, TINY, assert_same_weights, metrics, run_command, tiny_run


def test_help_does_not_import_torch():
    script = f"""
import contextlib, sys
from dist_msml.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert "torch" not in sys.modules
"""
    assert run_command([sys.executable, "-c", script]).stdout.count("usage:") == len(COMMANDS)


def test_a_mistake_is_a_message_without_a_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "dist_msml.train", "train.step=3"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr == "error: there is no setting 'train.step'. Did you mean train.steps?\n"


def test_the_default_folder_resumes_the_same_command_and_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed in (0, 1, 0):
        main(["train", *TINY, "pretrain.epochs=0", "train.steps=1", f"--seed={seed}"])
    output = capsys.readouterr()
    assert len(list((tmp_path / "runs").iterdir())) == 2
    assert output.err.count("has finished already") == 1
    assert "synthetic" in output.err and not output.out


@pytest.mark.parametrize("start", ["learned", "class_means"])
def test_training_through_triton_follows_the_reference_step_for_step(tmp_path, start):
    on_gpu = torch.cuda.is_available()
    settings = [
        "pretrain.epochs=0",
        "train.steps=4",
        "train.log_every=1",
        "train.tasks_per_step=2",
        "device=auto",
    ]
    settings += [
        "eval.episodes=2",
        "eval.val_episodes=2",
        "method.learn_step_size=true",
        f"method.head_start={start}",
    ]
    tiny_run(tmp_path / "reference", *settings, "method.backend=reference")
    command = [sys.executable, "-m", "dist_msml.train", *TINY, *settings, "method.backend=triton"]
    environment = os.environ | {"TRITON_INTERPRET": "0" if on_gpu else "1"}
    done = run_command([*command, f"run.dir={tmp_path / 'triton'}"], env=environment)
    assert "kernel backend: triton" in done.stderr
    ours, theirs = (
        [row["loss"] for row in metrics(tmp_path / name, "train")] for name in ("triton", "reference")
    )
    assert len(ours) == 4 and ours == pytest.approx(theirs, rel=1e-5)
    assert_same_weights(tmp_path / "triton", tmp_path / "reference", atol=2e-5)


def test_an_installed_wheel_trains_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    parts = ["setup.py", "pyproject.toml", "README.md", "dist_msml", "kernels", "configs", "launch"]
    run_command(["cp", "-RP", *parts, source], cwd=ROOT)
    run_command([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source])
    (wheel,) = tmp_path.glob("*.whl")
    run_command([sys.executable, "-m", "zipfile", "-e", wheel, site])
    script = "import dist_msml.cli as c, msml_kernels as k; print(c.__file__, k.__file__); c.main()"
    done = run_command(
        [sys.executable, "-c", script, "train", *TINY],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
    )
    assert done.stdout.count(str(site)) == 2
    assert len(list(tmp_path.glob("runs/demo-*/results.json"))) == 1
    command = [sys.executable, "-c", script, "scripts"]
    run_command(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    for folder in ("launch", "configs/sweeps"):
        run_command(["diff", "-r", ROOT / folder, tmp_path / folder])
    assert os.access(tmp_path / "launch/torchrun.sh", os.X_OK)
    assert (site / "dist_msml/reporting/mistakes.html").is_file()


def test_scripts_keeps_a_script_that_was_edited(tmp_path):
    cli.main(["scripts", str(tmp_path)])
    (edited := tmp_path / "launch/one_node.sbatch").write_text("mine")
    with pytest.raises(SystemExit, match="may hold your changes"):
        cli.main(["scripts", str(tmp_path)])
    assert edited.read_text() == "mine"


def test_a_finished_run_answers_without_torch_until_something_changes(tmp_path, capsys):
    words = ["train", *TINY, "pretrain.epochs=0", f"run.dir={tmp_path}"]
    cli.main(words)
    last_lines = capsys.readouterr().err.splitlines()[-2:]
    script = "import sys, dist_msml.cli as c; c.main(); print('torch' in sys.modules)"
    done = run_command([sys.executable, "-c", script, *words])
    assert (done.stdout, done.stderr.splitlines()[-2:]) == ("False\n", last_lines)
    (tmp_path / "results.json").unlink()
    cli.main(words)
    assert "finished already" not in capsys.readouterr().err
    with pytest.raises(SystemExit, match="other settings"):
        cli.main([*words, "seed=1"])
