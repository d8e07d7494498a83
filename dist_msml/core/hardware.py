"""This process's device, and the global settings of torch under which it computes."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from dist_msml.core.borrowed import borrowed
from dist_msml.core.errors import UserError

#: The oldest NVIDIA driver for each major version of CUDA.
DRIVERS = {"12": 525, "13": 580}


def choose_device(wanted: str, local_rank: int | None = None) -> torch.device:
    """`auto` takes the CPU only where there is no GPU, never because a GPU does not work."""
    if wanted == "cpu":
        return torch.device("cpu")
    if fault := driver_fault():
        raise UserError(fault)
    if not torch.cuda.is_available():
        if wanted == "cuda":
            raise UserError("device=cuda, but PyTorch finds no GPU; device=cpu runs without one")
        return torch.device("cpu")
    index = torch.cuda.current_device() if local_rank is None else local_rank % torch.cuda.device_count()
    return torch.device("cuda", index)


def driver_fault() -> str | None:
    """Why this process cannot use the GPUs that it was given, if it cannot."""
    # The driver counts whole GPUs even when CUDA cannot start, but not MIG instances.
    if torch.cuda.is_available() or not (
        torch.cuda.device_count() or (torch.version.cuda and mig_instance())
    ):
        return None
    cause = ""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = f" ({str(error).splitlines()[0].partition('. ')[0]})"
    cuda, driver = torch.version.cuda or "", _driver_version()
    oldest = DRIVERS.get(cuda.partition(".")[0])
    found = f"NVIDIA driver {driver}" if driver else "its NVIDIA driver"
    if driver and oldest and int(driver.partition(".")[0]) >= oldest:
        cure = "The driver is new enough, so check the GPU with nvidia-smi, or take another machine."
    else:
        cure = (
            f"Update the driver{f' to {oldest} or newer' if oldest else ''}, or install the build of torch "
            "for the CUDA version that nvidia-smi shows (https://pytorch.org/get-started)."
        )
    return (
        f"this machine has a GPU, but torch {torch.__version__} cannot start CUDA {cuda} with {found}"
        f"{cause}. {cure} device=cpu runs without the GPU."
    )


def _driver_version() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(query, text=True, timeout=20).partition("\n")[0].strip()
    return None


def mig_instance() -> str | None:
    """The UUID of the part of a GPU that this process was given, if it is one."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
    return first if first.startswith("MIG-") else None


def has_bf16(device: torch.device) -> bool:
    if device.type != "cuda":
        return torch.cpu._is_avx512_bf16_supported()
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


@contextmanager
def torch_settings(device: torch.device, exact: bool, deterministic: bool) -> Iterator[None]:
    """Compute on `device`, outside any autocast of the caller's. With `exact`, float32 is never rounded."""
    on_gpu, backends = device.type == "cuda", torch.backends
    with ExitStack() as stack:
        # Only if need be: while any autocast is open, those inside it keep their stale copies of the weights.
        if device.type != "meta" and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if on_gpu:
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(borrowed(backends.cudnn, "benchmark", not deterministic))
            stack.enter_context(borrowed(backends.cudnn, "deterministic", deterministic))
        if exact:
            # Each level inherits from the one above. From the top down, only the caller's own choices differ.
            library = backends.cudnn if on_gpu else backends.mkldnn
            matmul = (backends.cuda if on_gpu else backends.mkldnn).matmul
            stack.enter_context(borrowed(backends, "fp32_precision", "none"))
            for level in (library, library.conv, matmul):
                stack.enter_context(borrowed(level, "fp32_precision", "ieee" if on_gpu else "none"))
        yield
