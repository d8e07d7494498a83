"""Under torchrun: every case of test_deepspeed.py that needs two ranks, in one launch."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from benchmarks.sharding import measure
from dist_msml.core.stop import Stopped
from dist_msml.core.world import join_world
from dist_msml.evaluation.checks import open_data
from dist_msml.training.loop import Loop
from tests.support import tiny_run, tiny_settings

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
ENGINES = {"ddp": []} | {f"zero{n}": ["engine=deepspeed", f"deepspeed.zero_stage={n}"] for n in range(4)}
ENGINES |= {f"offload{n}": [*ENGINES[f"zero{n}"], "deepspeed.offload=true"] for n in (1, 2, 3)}
ENGINES |= {"checkpointing": ["model.activation_checkpointing=true"]}
# A small ViT. Its keys' bias would have a gradient of pure rounding, which Adam blows up.
VIT = [
    "model.backbone=test_vit",
    "model.weights=random",
    "model.options=None",
    "model.options.qkv_bias=false",
    "model.options.depth=2",
    "data.size=32",
    "data.resize=32",
    "train.backbone=all",
    "train.lr=1e-4",
]
#: What only stage 3 could get wrong.
SHARDED = {
    "vit": [*UNTRAINED, *VIT, "train.tasks_per_step=2", "eval.val_episodes=1", "eval.val_every=2"],
    "recomputed": [*UNTRAINED, *VIT, "train.tasks_per_step=1", "train.micro_batch=4", "train.steps=2"],
    "statistics": [*UNTRAINED, "model.norm=support", "train.tasks_per_step=1", "train.steps=2"],
    "frozen": [*UNTRAINED, "train.backbone=none", "method.learn_step_size=true"],
}
PAIRS = [
    *((case, f"zero{n}") for case in CASES for n in range(4) if (case, n) != ("metasgd", 3)),
    *((case, "zero3") for case in SHARDED),
    *(("msml", "offload1"), ("metasgd", "offload2"), ("msml", "offload3"), ("recomputed", "offload3")),
    *((case, "checkpointing") for case in ("msml", "metasgd", "statistics")),
]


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


def memory_by_engine():
    """What `benchmarks.sharding` measures, for a ViT with eight blocks."""
    base = [
        *VIT,
        "model.options.depth=8",
        "model.options.embed_dim=256",
        "train.tasks_per_step=2",
        "train.queries=1",
    ]
    with join_world(tiny_settings()) as world:
        choices = {name: tiny_settings(*base, *ENGINES[name]) for name in ("ddp", "zero3")}
        return {name: measure(each, open_data(each.data.path), world) for name, each in choices.items()}


def main(root):
    dist.init_process_group("gloo")
    cases = CASES | SHARDED
    for case, engine in [*((case, "ddp") for case in cases), *PAIRS]:
        tiny_run(root / f"{case}-{engine}", *cases[case], *ENGINES[engine])
    (root / f"held-{dist.get_rank()}.json").write_text(json.dumps(memory_by_engine()))
    msml = CASES["msml"]
    tiny_run(root / "msml-json", *msml, "engine=deepspeed", f"deepspeed.config={root / 'own.json'}")
    tiny_run(root / "msml-json3", *msml, "engine=deepspeed", f"deepspeed.config={root / 'own3.json'}")
    for engine in ("zero2", "zero3"):
        run_until(("train", 2), root / f"half-{engine}", *msml, *ENGINES[engine])
    for place, engine in [(("pretrain", 1), "ddp"), (("train", 1), "zero3"), (("train", 2), "offload2")]:
        run_until(place, root / "msml-relay3", *msml, *ENGINES[engine])
    tiny_run(root / "msml-relay3", *msml, *ENGINES["offload3"])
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
