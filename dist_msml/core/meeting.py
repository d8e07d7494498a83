"""How the ranks of a job find each other, and agree on what their hardware allows."""

import ipaddress
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from dist_msml.core.errors import UserError, some

START_SECONDS = 1800  # as long as PyTorch waits for a rank


class Member(NamedTuple):
    """What a rank tells the others before the first collective."""

    host: str
    #: Its address on the way to rank 0, unless that is loopback.
    address: str | None
    #: Why it cannot work, if it cannot.
    fault: str | None = None
    kind: str = "cpu"
    bf16: bool = False
    memory: int = 0
    #: The ranks of its machine for each device that it sees.
    sharing: int = 1
    mig: str | None = None


@contextmanager
def meeting(own: Member, device: torch.device) -> Iterator[list[Member]]:
    """Every rank's `Member`, once they are in a process group. A caller's own group is used and kept."""
    store = None
    if dist.is_initialized():
        members = [own] * dist.get_world_size()
        dist.all_gather_object(members, own)
    else:
        lasting, rank, size = next(dist.rendezvous("env://"))
        # torchrun keeps its store when it restarts the ranks, and the dead ranks' addresses are still in it.
        store = dist.PrefixStore(f"attempt-{_attempt(lasting, rank, size)}", lasting)
        members = _exchange(store, own, rank, size)
    _check(members)
    with _reachable(own, members):
        if store is not None:
            # NCCL refuses two ranks on one GPU, also in two of its MIG instances.
            nccl = all(member.kind == "cuda" and member.sharing == 1 and not member.mig for member in members)
            backend, gpu = ("nccl", device) if nccl else ("gloo", None)
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=gpu)
        yield members
    if store is not None:
        dist.destroy_process_group()


def _exchange(store: dist.Store, own: Member, rank: int, size: int) -> list[Member]:
    store.set(f"member-{rank}", json.dumps(own))
    members = [Member(*json.loads(store.get(f"member-{other}"))) for other in range(size)]
    store.set(f"read-{rank}", "")
    if rank == 0:  # the store may live in this process, which leaves if the job is refused
        store.wait([f"read-{other}" for other in range(size)])
    return members


def _check(members: list[Member]) -> None:
    for rank, member in enumerate(members):
        if member.fault:
            raise UserError(f"rank {rank} on {member.host}: {member.fault}")
    without = [f"rank {rank} on {member.host}" for rank, member in enumerate(members) if member.kind == "cpu"]
    if 0 < len(without) < len(members):
        raise UserError(
            f"some ranks of this job have a GPU, but not {some(without)}. "
            "Give every rank a GPU, or run them all with device=cpu."
        )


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


def address_towards(host: str | None) -> str | None:
    """This machine's address on its route to `host`, unless that is loopback. Nothing is sent."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(target)
            address: str = route.getsockname()[0]
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address


@contextmanager
def _reachable(own: Member, members: list[Member]) -> Iterator[None]:
    """Gloo listens where the host name resolves to. On Debian that is loopback, which no other node reaches.

    Rank 0's node may know itself only by that name, and then takes its route to another node.
    """
    other = next((member.address for member in members if member.address), None)
    name = None
    if other and "GLOO_SOCKET_IFNAME" not in os.environ and not address_towards(socket.gethostname()):
        name = _interface(own.address or address_towards(other))
    if name:
        os.environ["GLOO_SOCKET_IFNAME"] = name
    try:
        yield
    finally:
        if name:
            del os.environ["GLOO_SOCKET_IFNAME"]


def _interface(address: str | None) -> str | None:
    import psutil  # a job on one machine runs without it

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if address in (e.address for e in entries)), None)
