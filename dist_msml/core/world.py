"""The processes of a job: who this one is, its device, and how they talk."""

import atexit
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from dist_msml.core.errors import UserError, say
from dist_msml.core.hardware import choose_device, has_bf16, mig_instance, torch_settings
from dist_msml.core.meeting import Member, address_towards, meeting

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
    #: Carries flags and Python objects on the host, so that they never wait for a GPU.
    control: Any = None
    deterministic: bool = False
    #: The least GPU memory that any rank of the job has to itself.
    least_memory: int | None = None
    #: Every collective starts with these. An engine that shards parameters serves slower ranks in one.
    before_collective: list[Callable[[], None]] = field(default_factory=list, compare=False)

    @property
    def leader(self) -> bool:
        return self.rank == 0

    @property
    def precision(self) -> str:
        return "bf16" if self.bf16 else "fp32"

    @property
    def work_bytes(self) -> int:
        """The room for activations: the same on every rank, so it may shape a collective.

        It depends on the hardware alone, so a run repeats on the same one.
        """
        if self.device.type != "cuda":
            return CPU_WORK_BYTES
        return (self.least_memory or _memory(self.device)) // 3

    def share(self, items: range) -> range:
        """This rank's part of `items`. Shares differ by one at most, and rank 0 has a largest."""
        each, extra = divmod(len(items), self.size)
        start = self.rank * each + min(self.rank, extra)
        return items[start : start + each + (self.rank < extra)]

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.size > 1:
            self._arrive()
            dist.all_reduce(tensor)
        return tensor

    def start_sum(self, tensor: Tensor) -> Callable[[], object]:
        """Begin `sum`, and return what waits for it."""
        self._arrive()
        return dist.all_reduce(tensor, async_op=True).wait if self.size > 1 else lambda: None

    def gather(self, own: Tensor) -> Tensor:
        """Each rank's [n] -> everyone's [ranks, n]"""
        if self.size == 1:
            return own[None]
        whole = own.new_empty(self.size, len(own))
        self._arrive()
        dist.all_gather(list(whole), own)
        return whole

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        count = torch.tensor(int(flag))
        self._arrive()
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
        self._arrive()
        dist.broadcast_object_list(outcome, group=self.control)
        if outcome[1] is not None:
            raise UserError(outcome[1])
        return outcome[0]  # type: ignore[no-any-return]

    def _arrive(self) -> None:
        for duty in self.before_collective:
            duty()

    def autocast(self) -> torch.autocast:
        return torch.autocast("cuda" if self.device.type == "cuda" else "cpu", torch.bfloat16, self.bf16)

    def arithmetic(self) -> AbstractContextManager[None]:
        """Our work runs inside this. It sets torch's global settings, and then restores the caller's."""
        return torch_settings(self.device, not self.bf16, self.deterministic)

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


def single_process(settings: Hardware, local_rank: int | None = None) -> World:
    """A world of this process alone, as the settings ask. It changes nothing: see `World.arithmetic`."""
    device = choose_device(settings.device, local_rank)
    bf16 = has_bf16(device) if settings.precision == "auto" else settings.precision == "bf16"
    return World(device, bf16, deterministic=settings.deterministic)


@contextmanager
def join_world(settings: Hardware) -> Iterator[World]:
    """Join the ranks that a launcher started, if one did. A caller's own process group is used and kept."""
    local_rank = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        world = single_process(settings, local_rank)
        with world.arithmetic():
            yield world
        return
    unset = [key for key in ("RANK", "MASTER_ADDR", "MASTER_PORT") if key not in os.environ]
    if unset and not dist.is_initialized():
        raise UserError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but no launcher has set {', '.join(unset)}. "
            "Start the ranks with torchrun, or unset WORLD_SIZE to run one process."
        )
    alone, own = _introduce(settings, local_rank)
    with _lost_ranks_reported(), alone.arithmetic(), meeting(own, alone.device) as members:
        control: Any = dist.group.WORLD if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
        sharing = [sum(m.mig == other.mig for other in members) if m.mig else m.sharing for m in members]
        world = replace(
            alone,
            bf16=all(member.bf16 for member in members),
            rank=dist.get_rank(),
            size=len(members),
            control=control,
            least_memory=min(member.memory // ranks for member, ranks in zip(members, sharing, strict=True)),
        )
        with world.arithmetic():
            yield world
        dist.barrier(group=control)


def _introduce(settings: Hardware, local_rank: int | None) -> tuple[World, Member]:
    """A rank whose GPU fails still meets the others, so that they stop too, and do not wait for it."""
    own = Member(socket.gethostname(), address_towards(os.environ.get("MASTER_ADDR")))
    try:
        alone = single_process(settings, local_rank)
    except UserError as error:
        return World(torch.device("cpu")), own._replace(fault=str(error))
    local = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE", "1"))
    own = own._replace(kind=alone.device.type, bf16=alone.bf16, sharing=local)
    if own.kind == "cuda":
        sharing = -(-local // torch.cuda.device_count())
        own = own._replace(memory=_memory(alone.device), sharing=sharing, mig=mig_instance())
    return alone, own


def _memory(gpu: torch.device) -> int:
    return int(torch.cuda.get_device_properties(gpu).total_memory)


def join_alone(device: torch.device) -> None:
    """Make a process group of one, where no launcher has made any."""
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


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
            "Give the same command again: training resumes from its last checkpoint."
        ) from None
