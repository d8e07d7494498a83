"""Drivers that are too old, and jobs whose ranks have different hardware."""

import json
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from dist_msml import doctor, evaluate, predict, train
from dist_msml.core import world as worlds
from dist_msml.core.errors import UserError
from dist_msml.core.process import take_own_mig_instance
from dist_msml.core.world import join_world, single_process
from dist_msml.settings import Settings
from tests.cluster.jobs import Job, require
from tests.support import ROOT, TINY, assert_same_weights, tiny_run

GB = 10**9
UUIDS = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6,GPU-1a2b3c4d-0000-4106-c12f-20bd9faed9f6"
MIGS = "MIG-c7384736-a75d-5afc-978f-d2f1294409fd,MIG-a28ad590-3fda-56dd-84fc-0a0b96edc58d"


def old_driver(patch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). Please update")

    patch.setattr(torch.version, "cuda", "13.0")
    patch.setattr(torch.cuda, "is_available", lambda: False)
    patch.setattr(torch.cuda, "device_count", lambda: 2)
    patch.setattr(torch.cuda, "init", refuse)


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hardware") / "run"
    tiny_run(folder, "pretrain.epochs=0", "train.steps=0")
    return folder


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_an_old_driver_stops_every_command(device, run, tmp_path, monkeypatch):
    old_driver(monkeypatch)
    program(tmp_path / "nvidia-smi", "echo 550.54.15; echo 550.54.15")
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in "ab":
        (tmp_path / "support" / name).mkdir(parents=True)
        (tmp_path / "support" / name / "1.ppm").write_bytes(b"P5 1 1 255 " + name.encode())
    support = str(tmp_path / "support")
    for command, words in {
        train: [*TINY, f"run.dir={tmp_path / 'new'}"],
        evaluate: [str(run)],
        predict: [str(run), support, "--support", support],
        doctor: [],
    }.items():
        with pytest.raises(SystemExit, match=r"CUDA 13\.0 .* 550\.54\.15 .* 580 or newer.* device=cpu"):
            command.main([*words, f"device={device}"])
    assert not (tmp_path / "new").exists()
    evaluate.main([str(run), "device=cpu"])


def test_only_a_machine_without_a_gpu_falls_back_on_its_cpu(monkeypatch):
    old_driver(monkeypatch)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert single_process(Settings()).device.type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", MIGS)
    with pytest.raises(UserError, match="too old"):
        single_process(Settings())


def gpu(patch, gb, bf16=True, count=2, mig=None):
    """A GPU as far as joining can tell. The backend that was asked for is noted, and Gloo stands in."""
    patch.setattr(worlds, "choose_device", lambda *_: torch.device("cuda", 0))
    patch.setattr(worlds, "has_bf16", lambda _: bf16)
    patch.setattr(worlds, "mig_instance", lambda: mig)
    patch.setattr(torch.cuda, "device_count", lambda: count)
    patch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    patch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gb * GB))


def no_gpu(patch):
    patch.setattr(torch.cuda, "is_available", lambda: False)
    patch.setattr(torch.cuda, "device_count", lambda: 0)


#: The hardware of two ranks, and what both must conclude.
PAIRS = [
    (partial(gpu, gb=90), partial(gpu, gb=24), [8 * GB, "bf16", "nccl"]),
    (partial(gpu, gb=15, bf16=False), partial(gpu, gb=90), [5 * GB, "fp32", "nccl"]),
    (partial(gpu, gb=60), partial(gpu, gb=90, count=1), [15 * GB, "bf16", "gloo"]),
    (*(partial(gpu, gb=9, count=1, mig=name) for name in MIGS.split(",")), [3 * GB, "bf16", "gloo"]),
    (partial(gpu, gb=90), no_gpu, "have a GPU, but not rank 1"),
    (partial(gpu, gb=90), old_driver, "too old"),
]


def join_each_pair():
    rank, connect, backends = int(os.environ["RANK"]), dist.init_process_group, []
    store = next(dist.rendezvous("env://"))  # outlives each meeting, as torchrun's does
    dist.rendezvous = lambda _: iter([store])

    def through_gloo(backend, device_id, **options):
        backends.append(backend)
        connect("gloo", **options)

    dist.init_process_group = through_gloo
    for pair in PAIRS:
        with pytest.MonkeyPatch.context() as patch:
            pair[rank](patch)
            try:
                with join_world(Settings()) as world:
                    print(json.dumps([world.work_bytes, world.precision, backends[-1]]), flush=True)
            except UserError as error:
                print(json.dumps(str(error)), flush=True)
    raise SystemExit


def test_ranks_agree_on_what_their_hardware_allows(tmp_path):
    faults = dict.fromkeys(range(2), join_each_pair)
    job = Job(tmp_path / "run", ranks=2, faults=faults, env={"LOCAL_WORLD_SIZE": "2"}).succeed()
    for log in job.logs:
        for line, (*_, right) in zip(log.with_suffix(".out").read_text().splitlines(), PAIRS, strict=True):
            assert right in line if isinstance(right, str) else json.loads(line) == right


@pytest.mark.parametrize("began", ["fp32", "bf16"])
def test_a_resumed_run_keeps_the_precision_that_auto_chose(began, tmp_path, monkeypatch, capsys):
    short = ("precision=auto", "pretrain.epochs=0", "train.steps=4", "eval.episodes=2", "eval.val_episodes=2")
    monkeypatch.setattr(worlds, "has_bf16", lambda _: began == "bf16")
    tiny_run(tmp_path / "whole", *short)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("dist_msml.training.run._Run._validate", lambda run, _: 1 / (3 - run.progress.step))
        tiny_run(tmp_path / "moved", *short)
    monkeypatch.setattr(worlds, "has_bf16", lambda _: began != "bf16")
    assert tiny_run(tmp_path / "moved", *short)["precision"] == began
    assert f"began in {began} and keeps it" in capsys.readouterr().err
    assert_same_weights(tmp_path / "moved", tmp_path / "whole")


@pytest.mark.parametrize(
    ("visible", "own"), [(MIGS, MIGS.split(",")[1]), (UUIDS, UUIDS), ("2,3", "2,3"), ("", "")]
)
def test_each_rank_takes_a_mig_instance_of_its_own(visible, own, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("LOCAL_RANK", "1")
    take_own_mig_instance()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == own


def launched(script, visible, tmp_path, launcher):
    """What the ranks print. Python is real only for `launcher`, and torch would count one GPU."""
    python = program(
        tmp_path / "python",
        f"""case "$*" in
        *device_count*) echo 1 ;;
        *create_server*|*{launcher}*) exec "{sys.executable}" "$@" ;;
        *) echo "${{LOCAL_RANK:-}} $CUDA_VISIBLE_DEVICES $*" >>"{tmp_path}/seen" ;;
        esac""",
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "RANKS"))}
    environment |= {"PYTHON": str(python), "CUDA_VISIBLE_DEVICES": visible}
    subprocess.run([ROOT / "launch" / script, "seed=1"], env=environment, check=True, timeout=300)
    return sorted((tmp_path / "seen").read_text().splitlines())


@pytest.mark.parametrize(("visible", "ranks"), [(MIGS, 2), (UUIDS, 1)])
def test_torchrun_gets_a_rank_for_each_mig_instance(visible, ranks, tmp_path):
    (line,) = launched("torchrun.sh", visible, tmp_path, launcher="none")
    assert visible in line and f"--nproc-per-node={ranks} " in line


def test_uuids_pass_deepspeeds_launcher_unchanged(tmp_path):
    require("deepspeed")
    seen = launched("deepspeed.sh", MIGS, tmp_path, launcher="deepspeed.launcher")
    assert seen == [f"{rank} {MIGS} -u -m dist_msml.train seed=1 engine=deepspeed" for rank in range(2)]
