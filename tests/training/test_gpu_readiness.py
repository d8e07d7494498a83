"""What can be shown of a GPU step without one.

The `meta` device holds no values, so reading one back raises, and it refuses to mix with the host's tensors.
"""

from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timeline import modelled_step
from benchmarks.training import check_backbone, check_msml
from benchmarks.workloads import Workload
from dist_msml.core.errors import UserError
from dist_msml.core.world import World
from dist_msml.models.layers import Pass
from dist_msml.training.engines.base import Layout
from tests.support import tiny_run

SMALL = (
    "data.size=16",
    "data.resize=20",
    "model.backbone=wrn-10-1",
    "model.options=None",
    "model.dropout=0.5",
)
AUGMENTED = [
    f"{phase}.augment.{key}" for phase in ("train", "pretrain") for key in ("colour=0.2", "area=0.5")
]


class DeviceOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.count += not operation.is_view and isinstance(result, torch.Tensor) and result.is_meta
        return result


def operations(recipe, phase, *overrides):
    small = SMALL if recipe.startswith("msml") else []
    load = Workload(recipe, *small, *AUGMENTED, *overrides, world=World(torch.device("meta")))
    step = load.stepper(getattr(load, phase)())
    step()
    with DeviceOperations() as seen:
        assert step().is_meta
    return seen.count


@pytest.mark.parametrize(
    "recipe", ["msml_paper_1shot", "msml_mini", "msml_omniglot", "metasgd_paper", "protonet_omniglot"]
)
def test_a_step_never_waits_and_its_launches_do_not_grow_with_tasks(recipe):
    loop = ("method.steps=2", "method.stages=None", "method.stage_weights=None", "train.ways=None")
    loop = loop[3:] if recipe.startswith("protonet") else loop
    loop += ("train.turn_classes=true", "method.feature_power=0.8")
    few, many = (
        operations(
            recipe, "meta_training", *loop, f"train.tasks_per_step={tasks}", f"train.tasks_per_part={tasks}"
        )
        for tasks in (2, 16)
    )
    assert few == many > 0


@pytest.mark.parametrize("recipe", ["msml_paper_1shot", "msml_mini"])
def test_a_pretraining_step_never_waits(recipe):
    few, many = (operations(recipe, "pretraining", f"pretrain.batch={size}") for size in (8, 24))
    assert few == many > 0


def test_a_meta_training_step_sends_one_message():
    loop = ("method.steps=2", "method.stages=None", "method.stage_weights=None")
    backbone, head, bias, figures = 282_128, 640 * 5, Layout.ALIGNMENT, 3
    (message,) = modelled_step("msml_paper_1shot", "meta_training", "train.tasks_per_step=8", *loop).messages
    assert message.size == 4 * (backbone + head + bias + figures)


def test_pretraining_makes_eight_collectives_and_sends_most_gradients_before_the_backward_pass_ends():
    step = modelled_step("msml_mini", "pretraining", "pretrain.batch=16", "pretrain.ghost_batch=2")
    *early, last, _statistics, _filters = step.messages
    assert step.collectives == 8
    assert sum(message.size for message in early) > 20 * last.size
    assert all(one.start < following.start for one, following in pairwise([*early, last]))


def test_our_steps_equal_the_published_algorithm_and_plain_pytorch(monkeypatch):
    compared = []
    monkeypatch.setattr("benchmarks.training.agree", lambda _what, *pair, **_: compared.append(pair))
    check_msml(torch.device("cpu"), "method.steps=3", "method.stages=[1, 2, 3]", "episode.queries=2")
    check_backbone(torch.device("cpu"), Pass("batch"))
    assert len(compared) == 5
    for ours, theirs in compared:
        assert (ours - theirs).norm() < 2e-3 * theirs.norm()


def test_compiling_a_backbone_that_adapts_is_refused(tmp_path):
    with pytest.raises(UserError, match="adapts the head alone"):
        tiny_run(tmp_path, "method.name=metasgd", "compile=fuse")
