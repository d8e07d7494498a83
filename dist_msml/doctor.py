"""Report versions, devices and the collective backend, and check every kernel against its reference here.

Under torchrun, each rank checks its own device, and the ranks check that they reach each other.
"""

__lazy_modules__ = [
    "torch",
    "torch.distributed",
    "dist_msml.core.hardware",
    "dist_msml.core.world",
    "msml_kernels.backends",
    "msml_kernels.selfcheck",
]

import argparse
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata

import torch
import torch.distributed as dist

from dist_msml.core.errors import reported_errors
from dist_msml.core.hardware import driver_fault
from dist_msml.core.process import accept_local_rank, tune_process
from dist_msml.core.world import World, join_alone, join_world, single_process
from dist_msml.settings import Settings
from msml_kernels.backends import device_obstacle
from msml_kernels.selfcheck import check

PACKAGES = ("dist-msml", "torch", "triton", "deepspeed", "wandb", "webdataset", "timm", "numpy")
#: A line of the report, and whether it is free of faults.
Finding = tuple[str, bool]


def versions() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.platform()}"
    for package in PACKAGES:
        try:
            yield f"  {package} {metadata.version(package)}"
        except metadata.PackageNotFoundError:
            yield f"  {package} is not installed"
    if fault := driver_fault():
        yield f"GPU: {fault}"
    elif torch.cuda.is_available():
        yield f"  CUDA {torch.version.cuda or torch.version.hip}, cuDNN {torch.backends.cudnn.version()}"
    else:
        yield f"PyTorch finds no GPU ({'a CUDA' if torch.version.cuda else 'not a CUDA'} build)"
    yield f"SLURM: {shutil.which('sbatch') or 'no sbatch on PATH'}"


def check_collectives(world: World) -> Finding:
    try:
        join_alone(world.device)
        total = torch.tensor(world.rank + 1.0, device=world.device)
        dist.all_reduce(total)
        backend, right = dist.get_backend(), float(total) == world.size * (world.size + 1) / 2
    except RuntimeError as error:
        return f"Collectives: FAILED: {error}", False
    return f"Collectives: {backend}, all-reduce over {world.size} rank(s): {_verdict(right)}", right


def check_device(world: World, label: str) -> Iterator[Finding]:
    yield f"{label}{_describe(world.device)}; precision=auto is {world.precision}", True
    if obstacle := device_obstacle(world.device):
        yield f"  Triton is not used: {obstacle}", True
    with world.arithmetic():
        checks = list(check(world.device))
    for name, backend, error, passed in checks:
        yield f"  {name:<30} {backend:<7} relative error {error:.1e}  {_verdict(passed)}", passed


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"cpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"
    gpu = torch.cuda.get_device_properties(device)
    return f"{device}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB"


def _verdict(passed: bool) -> str:
    return "ok" if passed else "FAILED"


def findings(settings: Settings, world: World) -> Iterator[Finding]:
    yield from ((line, True) for line in versions())
    yield check_collectives(world)
    if world.size == 1:
        for index in range(torch.cuda.device_count() if world.device.type == "cuda" else 1):
            yield from check_device(single_process(settings, index), "")
        return
    ranks: list[list[Finding]] = [[] for _ in range(world.size)]
    own = list(check_device(world, f"Rank {world.rank} on {platform.node()}, "))
    dist.all_gather_object(ranks, own, group=world.control)
    for rank in ranks:
        yield from rank


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="dist-msml doctor", description=__doc__)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    accept_local_rank(parser)
    words = sys.argv[1:] if argv is None else argv
    words = [f"--{word}" if word.startswith("device=") else word for word in words]  # as the other commands
    settings = Settings(device=parser.parse_args(words).device)
    tune_process()

    faults = 0
    with reported_errors(), join_world(settings) as world:
        for line, sound in findings(settings, world):
            faults += not sound
            if world.leader:
                print(line, flush=True)
    if world.leader and faults:
        cure = "If only Triton's did, give msml and metasgd method.backend=torch."
        sys.exit(f"error: {faults} check(s) failed. {cure}")
    if world.leader:
        print("All checks passed.")


if __name__ == "__main__":
    main()
