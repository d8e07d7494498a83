"""Trains every case below into FOLDER/<case>, in one launch: `ranks_main.py FOLDER`."""

import sys
from pathlib import Path

import torch.distributed as dist

from dist_msml.training.engines import buckets
from tests.support import ROOT, tiny_run

NO_PRETRAINING = ("pretrain.epochs=0",)
WHOLE_NETWORK = (
    *NO_PRETRAINING,
    "method.name=metasgd",
    "method.head_start=learned",
    "method.feature_length=None",
)
ONE_STEP = ("method.steps=1", "method.geometry=euclidean")
OWN_LOSS = (*NO_PRETRAINING, "train.tasks_per_step=1", "train.optimizer=sgd", "train.lr=0.001")
CASES = {
    # Small batches: over 200 glyphs, PyTorch's own batch statistics on a CPU are good to only 1e-4.
    "both_phases": (
        "data.path={folder}/few",
        "pretrain.batch=20",
        "pretrain.ghost_batch=None",
        "pretrain.parts=2",
        "pretrain.lr=0.01",
        "pretrain.transfer_check=true",
    ),
    "muon": (
        "data.path={folder}/few",
        "data.size=32",
        "pretrain.scale=0.5",
        "pretrain.batch=20",
        "pretrain.lr=0.01",
        "pretrain.ghost_batch=4",
        "pretrain.muon_lr=0.03",
        "pretrain.classifier=cosine",
        "train.turn_classes=true",
    ),
    "msml_paper": (*NO_PRETRAINING, "method.head_start=learned", "model.norm=batch", "train.backbone=subset"),
    # The ranks share the images of one task, or of tasks that they cannot share evenly.
    "one_task": (*NO_PRETRAINING, "train.tasks_per_step=1", "model.norm=support", "episode.shots=2"),
    "one_task_as_published": (
        *NO_PRETRAINING,
        "train.tasks_per_step=1",
        "model.norm=batch",
        "method.second_order=false",
    ),
    "five_tasks_of_a_users_backbone": (
        *NO_PRETRAINING,
        f"model.backbone={ROOT}/examples/strided.py:strided",
        "model.norm=support",
        "train.tasks_per_step=5",
        "train.tasks_per_part=1",
        "eval.episodes=2",
        "eval.val_episodes=1",
    ),
    "recomputed": (
        *NO_PRETRAINING,
        "train.tasks_per_step=1",
        "train.micro_batch=4",
        "train.turn_classes=true",
    ),
    "frozen_backbone": (
        *NO_PRETRAINING,
        "train.tasks_per_step=1",
        "train.backbone=none",
        "model.mirror=true",
    ),
    "idle_ranks": (*WHOLE_NETWORK, *ONE_STEP, "train.tasks_per_step=1", "model.norm=support"),
    "uneven_parts": (*NO_PRETRAINING, "train.tasks_per_step=7", "train.tasks_per_part=2"),
    "fixed_features": (*NO_PRETRAINING, "train.backbone=none", "model.dropout=0", "train.augment.rotate=0"),
    "anil": (
        *NO_PRETRAINING,
        "method.geometry=euclidean",
        "method.multi_stage=false",
        "method.head_start=learned",
    ),
    "protonet": (*NO_PRETRAINING, "method.name=protonet"),
    "metasgd": (*WHOLE_NETWORK, *ONE_STEP, "method.learn_step_size=true", "model.norm=support"),
    "weighted": (*WHOLE_NETWORK, *ONE_STEP, "method.learn_step_size=true", "method.prior_weight=1-alpha"),
    "maml": (*WHOLE_NETWORK, *ONE_STEP, "model.norm=batch"),
    "fomaml": (*WHOLE_NETWORK, *ONE_STEP, "method.second_order=false"),
    # Methods with losses or optimizers of their own. All but Reptile have their images dealt over the ranks.
    "feat": (*OWN_LOSS, "method.name=feat", "method.contrastive_weight=0.5"),
    "frn": (*OWN_LOSS, "method.name=frn", "model.options.pools=3", "train.micro_batch=4"),
    "relation": (*OWN_LOSS, "method.name=relation", "method.width=4", "model.norm=support"),
    "matching": (*OWN_LOSS, "method.name=matching", "method.reads=2"),
    "reptile": (*NO_PRETRAINING, "method.name=reptile", "method.steps=2", "method.train_steps=3"),
    "mtl": (*NO_PRETRAINING, "method.name=mtl", "method.steps=3", "train.tasks_per_step=1"),
}


def train_all(folder):
    for case, overrides in CASES.items():
        own = (override.format(folder=folder) for override in overrides)
        tiny_run(Path(folder) / case, "train.steps=3", *own)


if __name__ == "__main__":
    buckets.LEAST_SPLIT = 0  # so that even these small gradients travel in pieces
    dist.init_process_group("gloo")
    train_all(sys.argv[1])
    dist.destroy_process_group()
