"""The processes of a job: who this one is, its device, and how they talk."""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from dist_msml.core.errors import UserError, say

START_SECONDS = 1800  # as long as PyTorch waits for a rank
CPU_WORK_BYTES = 128 << 20  # a CPU is fastest on small batches, whose activations stay near its caches


class Hardware(Protocol):
    """The settings that choose a device and its arithmetic."""

    @property
    def device(self) -> str: ...
    @property
    def precision(self) -> str: ...
    @property
    def deterministic(self) -> bool: ...


@dataclass(frozen=True)
class World:
    device: torch.device
    bf16: bool = False
    rank: int = 0
    size: int = 1
    ranks_per_device: int = 1
    #: Carries flags and Python objects on the host, so that they never wait for a GPU.
    control: Any = None

    @property
    def leader(self) -> bool:
        return self.rank == 0

    @property
    def precision(self) -> str:
        return "bf16" if self.bf16 else "fp32"

    @property
    def work_bytes(self) -> int:
        """The room for activations. It depends on the hardware alone, so a run repeats on the same one."""
        if self.device.type != "cuda":
            return CPU_WORK_BYTES
        return int(torch.cuda.get_device_properties(self.device).total_memory) // (3 * self.ranks_per_device)

    def share(self, items: range) -> range:
        """This rank's part of `items`. Shares differ by one at most, and rank 0 has a largest."""
        each, extra = divmod(len(items), self.size)
        start = self.rank * each + min(self.rank, extra)
        return items[start : start + each + (self.rank < extra)]

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        """Begin `sum`, and return what waits for it."""
        return dist.all_reduce(tensor, async_op=True).wait if self.size > 1 else lambda: None

    def gather(self, own: Tensor) -> Tensor:
        """Each rank's [n] -> everyone's [ranks, n]"""
        if self.size == 1:
            return own[None]
        whole = own.new_empty(self.size, len(own))
        dist.all_gather(list(whole), own)
        return whole

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        count = torch.tensor(int(flag))
        dist.all_reduce(count, group=self.control)
        return bool(count)

    def from_leader[T](self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone. Every rank gets its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leader:
            try:
                outcome[0] = work()
            except (UserError, OSError) as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome, group=self.control)
        if outcome[1] is not None:
            raise UserError(outcome[1])
        return outcome[0]  # type: ignore[no-any-return]

    def autocast(self) -> torch.autocast:
        return torch.autocast("cuda" if self.device.type == "cuda" else "cpu", torch.bfloat16, self.bf16)

    def say(self, message: str) -> None:
        if self.leader:
            say(message)

    def progress(self, name: str, total: int, unit: str, done: int = 0, quiet: bool = False) -> tqdm:
        """A bar with the time left, on rank 0. A `quiet` one shows only if the work turns out slow."""
        # A log file gets a line now and then, where a terminal gets a live bar.
        pause = 0.1 if os.isatty(2) else 30
        return tqdm(
            desc=name,
            total=total,
            initial=done,
            unit=unit,
            disable=not self.leader,
            mininterval=pause,
            maxinterval=2 * pause,
            dynamic_ncols=True,
            delay=2 if quiet else 0,
            leave=not quiet,
        )


def single_process(settings: Hardware, local_rank: int = 0) -> World:
    """A world of this process alone, on the device and in the precision that the settings ask for."""
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError("device=cuda, but PyTorch finds no GPU")
    if settings.device == "cpu" or not torch.cuda.is_available():
        device = torch.device("cpu")
        native = torch.cpu._is_avx512_bf16_supported()
    else:
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not settings.deterministic
        torch.backends.cudnn.deterministic = settings.deterministic
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    bf16 = native if settings.precision == "auto" else settings.precision == "bf16"
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = settings.precision != "fp32"
    return World(device, bf16)


@contextmanager
def join_world(settings: Hardware) -> Iterator[World]:
    """Join the ranks that a launcher started, if one did. A caller's own process group is used and kept."""
    alone = single_process(settings, int(os.environ.get("LOCAL_RANK", 0)))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield alone
        return
    on_gpu = alone.device.type == "cuda"
    local = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1"))
    sharing = -(-local // torch.cuda.device_count()) if on_gpu else local
    ours = not dist.is_initialized()
    if ours and (unset := [key for key in ("RANK", "MASTER_ADDR", "MASTER_PORT") if key not in os.environ]):
        raise UserError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but no launcher has set {', '.join(unset)}. "
            "Start the ranks with torchrun, or unset WORLD_SIZE to run one process."
        )
    with _lost_ranks_reported():
        if ours:
            _connect(alone.device if on_gpu and sharing == 1 else None)  # NCCL refuses two ranks on one GPU
        control: Any = dist.group.WORLD if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
        yield World(alone.device, alone.bf16, dist.get_rank(), dist.get_world_size(), sharing, control)
        dist.barrier(group=control)
    if ours:
        dist.destroy_process_group()


def join_alone(device: torch.device) -> None:
    """Make a process group of one, where no launcher has made any."""
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def _connect(gpu: torch.device | None) -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun keeps its store when it restarts the ranks, and the dead ranks' addresses are still in it.
    fresh = dist.PrefixStore(f"attempt-{_attempt(store, rank, size)}", store)
    dist.init_process_group("nccl" if gpu else "gloo", store=fresh, rank=rank, world_size=size, device_id=gpu)


def _attempt(store: dist.Store, rank: int, size: int) -> int:
    """A number that is new at every start, and the same on all ranks, as torchrun's restart count is not."""
    if rank:
        attempt = int(store.get(f"answer-{store.add('questions', 1)}"))
        store.add(f"informed-{attempt}", 1)
        return attempt
    attempt, answered = store.add("attempts", 1), 0
    deadline = time.monotonic() + START_SECONDS
    while store.add(f"informed-{attempt}", 0) < size - 1:
        if answered < store.add("questions", 0):
            answered += 1
            store.set(f"answer-{answered}", str(attempt))
        elif time.monotonic() < deadline:
            time.sleep(0.01)
        else:
            raise UserError(f"not all of the {size} ranks started within {START_SECONDS} seconds")
    return attempt


@contextmanager
def _lost_ranks_reported() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Gloo raises a plain RuntimeError, and names its source file.
        if not (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
            raise
        cause = str(error).splitlines()[0].split("] ", 1)[-1].split(". ")[0]
        raise UserError(
            f"rank {os.environ['RANK']} lost contact with another rank ({cause}). "
            "The same command resumes the run from its last checkpoint."
        ) from None
