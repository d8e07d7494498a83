"""Tiny runs, in this process or under torchrun."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from dist_msml.core.world import single_process
from dist_msml.evaluation.results import score_again
from dist_msml.methods import resolve
from dist_msml.runs.trained import load_trained
from dist_msml.settings.recipes import load_settings
from dist_msml.training.run import train

ROOT = Path(__file__).parent.parent

# On top of the demo recipe: both phases, with dropout and augmentation, in about a second.
TINY = [
    "data.size=16",
    "model.options.width=8",
    "model.dropout=0.2",
    "episode.queries=3",
    "method.steps=4",
    "method.stages=[2, 4]",
    "method.stage_weights=[0.3, 0.7]",
    "pretrain.epochs=1",
    "pretrain.batch=400",
    "pretrain.ghost_batch=50",
    "pretrain.transfer_check=false",
    "train.steps=6",
    "train.tasks_per_step=4",
    "train.queries=2",
    "train.augment.rotate=10",
    "train.log_every=2",
    "train.checkpoint_every=2",
    "eval.episodes=20",
    "eval.val_every=3",
    "eval.val_episodes=10",
    "precision=fp32",
    "device=cpu",
    "wandb.mode=disabled",
]


def tiny_settings(*overrides):
    return resolve(load_settings("demo", TINY, overrides))


def tiny_run(folder, *overrides):
    """Train in this process, and return the results."""
    return train(tiny_settings(f"run.dir={folder}", *overrides))


def evaluate(folder, *overrides):
    run = load_trained(folder, overrides)
    return score_again(run, single_process(run.settings))


def torchrun(ranks, *arguments):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc_per_node={ranks}",
        *map(str, arguments),
    ]


def run_command(command, **options):
    """Run a command that must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def metrics(folder, phase=None):
    rows = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return [row for row in rows if phase in (None, row["phase"])]


def last_weights(folder):
    """The weights after the last step, which need not be the ones that validation chose."""
    tensors = load_file(Path(folder) / "checkpoint.safetensors")
    return {
        name.removeprefix("weights/"): value for name, value in tensors.items() if name.startswith("weights/")
    }


def assert_same_weights(one, other, atol=0.0):
    torch.testing.assert_close(last_weights(one), last_weights(other), atol=atol, rtol=0)


def peak_bytes(run):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0))
