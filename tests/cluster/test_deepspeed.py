"""DeepSpeed computes what ddp computes, shares its checkpoints, and refuses what would break either."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from dist_msml.core.errors import UserError
from dist_msml.core.world import World
from dist_msml.runs.checkpoint import Checkpoint
from dist_msml.settings import DeepSpeedSettings
from dist_msml.training.engines import build_engine
from dist_msml.training.engines.base import Update
from tests.cluster.deepspeed_main import CASES, ENGINES, PAIRS
from tests.cluster.jobs import LONG, Job, assert_same_run, reached, wait_for
from tests.support import ROOT, last_weights, metrics, run_command, tiny_run, torchrun

OWN_JSON = {
    "train_batch_size": "auto",
    "gradient_clipping": "auto",
    "fp16": {"enabled": False, "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "steps_per_print": 1,
    "wall_clock_breakdown": True,
    "zero_optimization": {
        "stage": 2,
        "overlap_comm": True,
        "reduce_scatter": False,
        "contiguous_gradients": False,
        "round_robin_gradients": True,
        "reduce_bucket_size": 100,
        "allgather_bucket_size": 100,
        "offload_optimizer": {"device": "none"},
    },
}
# As Hugging Face's manual has it, with the weights left on the device.
OWN_STAGE_3 = {
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "overlap_comm": True,
        "sub_group_size": 1e9,
        "stage3_prefetch_bucket_size": "auto",
        "stage3_max_live_parameters": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "wall_clock_breakdown": True,
}
#: Stage 3 sums each part over the ranks, and then the parts.
OTHER_ORDER = 1e-5


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed")
    (root / "own.json").write_text(json.dumps(OWN_JSON), encoding="utf-8-sig")
    (root / "own3.json").write_text(json.dumps(OWN_STAGE_3))
    command = torchrun(2, "-m", "tests.cluster.deepspeed_main", root)
    done = run_command(command, cwd=ROOT, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert not done.stdout
    assert all(f"DeepSpeed: ZeRO stage {stage}" in done.stderr for stage in range(4))
    assert "stage 3, with the optimizer on the host" in done.stderr
    return root


def assert_same_state(one, other, atol=0.0):
    """The weights and the optimizer's state."""
    found, expected = (load_file(folder / "checkpoint.safetensors") for folder in (one, other))
    assert any(name.endswith("/exp_avg_sq") for name in expected)
    torch.testing.assert_close(found, expected, atol=atol, rtol=0)


@pytest.mark.parametrize(("case", "engine"), PAIRS)
def test_each_stage_equals_ddp(runs, case, engine):
    ours, plain = runs / f"{case}-{engine}", runs / f"{case}-ddp"
    atol = OTHER_ORDER if engine.endswith("3") else 0.0
    assert_same_state(ours, plain, atol)
    chosen, expected = (load_file(folder / "model.safetensors") for folder in (ours, plain))
    torch.testing.assert_close(chosen, expected, atol=atol, rtol=0)
    assert (ours / "episodes.json").read_text() == (plain / "episodes.json").read_text()
    for found, row in zip(metrics(ours), metrics(plain), strict=True):
        for key in row.keys() & {"loss", "accuracy", "adapted_manifold_distance"}:
            assert found[key] == pytest.approx(row[key], abs=1e-4)


@pytest.mark.parametrize("rank", range(2))
def test_stage_3_holds_a_share_of_the_model(runs, rank):
    """In units of the whole weights, ddp holds four: weights, gradients and Adam's two moments."""
    memory = json.loads((runs / f"held-{rank}.json").read_text())
    plain, sharded = (
        {key: value / each["weights"] for key, value in each.items()} for each in memory.values()
    )
    assert plain["held"] >= 4
    assert sharded["held"] < 0.55 * plain["held"]
    assert sharded["peak"] < sharded["held"] + 0.75  # never all the weights or gradients at once


def test_weights_stay_float32_under_bf16(runs):
    weights = last_weights(runs / "bf16-zero2").values()
    assert {value.dtype for value in weights if value.is_floating_point()} == {torch.float32}


def test_a_users_json_changes_nothing(runs):
    assert_same_state(runs / "msml-json", runs / "msml-ddp")
    assert_same_state(runs / "msml-json3", runs / "msml-offload3")


def test_a_run_changes_engine_at_every_resume(runs):
    assert_same_state(runs / "msml-relay", runs / "msml-ddp")
    assert_same_state(runs / "msml-relay3", runs / "msml-ddp", OTHER_ORDER)


@pytest.mark.parametrize(
    ("first", "engine", "ranks"), [("zero3", "ddp", 1), ("zero2", "zero1", 3), ("zero3", "zero3", 3)]
)
def test_two_deepspeed_ranks_resume_on_another_number(runs, tmp_path, first, engine, ranks):
    folder = shutil.copytree(runs / f"half-{first}", tmp_path / "run")
    job = Job(folder, *CASES["msml"], *ENGINES[engine], ranks=ranks).succeed()
    assert "Resuming from train step 2" in job.output
    assert_same_state(folder, runs / "msml-ddp", atol=1e-5)  # other ranks sum in another order


def test_the_deepspeed_launcher_trains_and_stops_on_a_signal(tmp_path, long_reference):
    folder, log = tmp_path / "a 'run' [1]", tmp_path / "log"
    with log.open("w") as file:
        launcher = subprocess.Popen(
            [
                ROOT / "launch/deepspeed.sh",
                *LONG,
                f"run.dir={folder}",
                "deepspeed.config=launch/deepspeed.json",
            ],
            env=os.environ | {"RANKS_PER_NODE": "2", "PYTHON": sys.executable},
            cwd=ROOT,
            stderr=file,
        )
    try:
        wait_for(lambda: reached(folder, 30) or launcher.poll() is not None, explain=log.read_text)
    finally:
        launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(120) != 0
    assert "ZeRO stage 2" in log.read_text()
    assert "stopped by a signal" in log.read_text()
    assert 30 <= Checkpoint.load(folder / "checkpoint.safetensors").progress.step < 120
    Job(folder, ranks=2, base=LONG).succeed()
    assert_same_run(folder, long_reference)


def step_on_a_broken_gradient():
    for stage, offload in ((2, False), (2, True), (3, False), (3, True)):
        model = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        update = Update(model, torch.optim.Adam(model.parameters()), None, metrics=1)
        settings = DeepSpeedSettings(zero_stage=stage, offload=offload)
        engine = build_engine(update, World(torch.device("cpu")), "deepspeed", settings)
        loss = engine.step([lambda model=model: (model.weight * 0).sqrt().sum()[None]])
        assert (model.weight if settings == DeepSpeedSettings(zero_stage=2) else loss).isnan().all()
        assert model.weight.is_contiguous(memory_format=torch.channels_last)
    sys.exit()


def test_without_a_launcher_a_broken_gradient_is_not_skipped_in_silence(tmp_path):
    Job(tmp_path / "run", faults={0: step_on_a_broken_gradient}).succeed()


@pytest.mark.parametrize(
    ("own", "reason"),
    [
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, "weights stay on the devices"),
        ({"zero_optimization": {"stage": 1}}, "deepspeed.zero_stage is 2"),
        ({"fp16": {"enabled": True}}, "float32 weights"),
        ({"bf16": {"enabled": True}}, "precision=bf16"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}, "train.lr"),
        ({"scheduler": {"type": "WarmupLR"}}, "train.schedule"),
        ({"gradient_accumulation_steps": 4}, "train.tasks_per_part"),
        ({"gradient_clipping": 1.0}, "Stiefel head"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "offload_optimizer"),
        ({"communication_data_type": "fp16"}, "not known to leave the result"),
        ({"zero_optimization": {"reduce_bucket_size": -1}}, "DeepSpeed refuses"),
        ([], "JSON objects"),
        (None, "cannot read"),
    ],
)
def test_refusals_come_before_anything_is_written(tmp_path, own, reason):
    if own is not None:
        (tmp_path / "own.json").write_text(json.dumps(own))
    own = ["engine=deepspeed", "deepspeed.zero_stage=2", f"deepspeed.config={tmp_path / 'own.json'}"]
    with pytest.raises(UserError, match=reason):
        tiny_run(tmp_path / "run", *own)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["deepspeed.zero_stage=4"], "use 0, 1, 2 or 3"),
        (["deepspeed.offload=true"], "use ZeRO stage 1, 2 or 3"),
        (["deepspeed.zero_stage=3", "method.name=metasgd"], "metasgd may adapt it.*use stage 2"),
        (["deepspeed.zero_stage=3", "compile=fuse"], "compile=none"),
    ],
)
def test_what_cannot_be_sharded_is_refused(tmp_path, overrides, reason):
    with pytest.raises(UserError, match=reason):
        tiny_run(tmp_path / "run", "engine=deepspeed", *overrides)
    assert not (tmp_path / "run").exists()
