"""Under torchrun: every case of test_deepspeed.py that needs two ranks, in one launch."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from dist_msml.core.stop import Stopped
from dist_msml.training.loop import Loop
from tests.support import tiny_run

SHORT = ["train.steps=4", "eval.val_every=4", "eval.episodes=4", "eval.val_episodes=2"]
# Rank 0 has two parts a step, and rank 1 has one.
UNEVEN = [*SHORT, "train.tasks_per_step=3", "train.tasks_per_part=1"]
UNTRAINED = [*UNEVEN, "pretrain.epochs=0"]
CASES = {
    # Its pretraining has SGD inside DeepSpeed, and Muon outside.
    "msml": [
        *UNEVEN,
        "pretrain.batch=800",
        "pretrain.parts=2",
        "pretrain.muon_lr=0.03",
        "method.head_start=learned",
    ],
    "metasgd": [
        *UNTRAINED,
        "method.name=metasgd",
        "method.learn_step_size=true",
        "model.norm=batch",
        "method.steps=2",
        "method.stages=[1, 2]",
    ],
    "protonet": [*UNTRAINED, "method.name=protonet", "train.backbone=subset"],
    "idle": [*UNTRAINED, "train.tasks_per_step=1"],
    "bf16": [*UNTRAINED, "precision=bf16", "model.options.width=2", "train.steps=2"],
}
ENGINES = {"ddp": []} | {f"zero{n}": ["engine=deepspeed", f"deepspeed.zero_stage={n}"] for n in range(3)}


def run_until(place, folder, *overrides):
    """Train until a signal comes after this phase and step."""
    validate = Loop._validate

    def signalling(loop):
        if (loop.progress.phase, loop.progress.step) == place:
            os.kill(os.getpid(), signal.SIGUSR1)
        validate(loop)

    with patch.object(Loop, "_validate", signalling), suppress(Stopped):
        tiny_run(folder, *overrides)
        raise AssertionError("the run did not stop")


def main(root):
    dist.init_process_group("gloo")
    for case, overrides in CASES.items():
        for engine, choice in ENGINES.items():
            tiny_run(root / f"{case}-{engine}", *overrides, *choice)
    msml = CASES["msml"]
    tiny_run(root / "msml-json", *msml, "engine=deepspeed", f"deepspeed.config={root / 'own.json'}")
    run_until(("train", 2), root / "half", *msml, *ENGINES["zero2"])
    relay = [
        (("pretrain", 1), "ddp"),
        (("pretrain", 3), "zero1"),
        (("train", 1), "zero2"),
        (("train", 2), "zero0"),
    ]
    for place, engine in [*relay, (("train", 3), "ddp")]:
        run_until(place, root / "msml-relay", *msml, *ENGINES[engine])
    tiny_run(root / "msml-relay", *msml, *ENGINES["zero2"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
