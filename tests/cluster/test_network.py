"""Two nodes whose host names resolve to loopback, as Debian's do. Each is a set of namespaces made here."""

import os
import socket
import subprocess
from functools import partial

import pytest
import torch

from dist_msml.core.world import join_world
from dist_msml.settings import Settings
from tests.cluster.jobs import Job, require, wait_for

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # set aside for examples, and here on a link that leads nowhere else


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True, capture_output=True)


def node(rank, folder):
    os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS | os.CLONE_NEWUTS)
    socket.sethostname(f"node{rank}")
    hosts = folder / f"hosts{rank}"
    hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{rank}\n{ADDRESSES[1 - rank]} node{1 - rank}\n")
    shell(f"mount --make-rprivate /; mount --bind '{hosts}' /etc/hosts; ip link set lo up")
    if rank:
        (folder / f"pid-{os.getpid()}").touch()
        wait_for((folder / "linked").exists, 60)
    else:
        peer = wait_for(lambda: list(folder.glob("pid-*")), 60)[0].name.removeprefix("pid-")
        shell(f"ip link add name wire0 type veth peer name wire1; ip link set wire1 netns {peer}")
        (folder / "linked").touch()
    shell(f"ip addr add {ADDRESSES[rank]}/24 dev wire{rank}; ip link set wire{rank} up")
    (folder / f"up{rank}").touch()
    wait_for((folder / f"up{1 - rank}").exists, 60)

    del os.environ["GLOO_SOCKET_IFNAME"]
    for master in ("node0", ADDRESSES[0]):
        os.environ.update(MASTER_ADDR=master, MASTER_PORT=str(29000 + len(master)))
        with join_world(Settings(device="cpu")) as world:
            print(float(world.sum(torch.tensor(rank + 1.0))), flush=True)
        assert "GLOO_SOCKET_IFNAME" not in os.environ
    raise SystemExit


def test_two_nodes_meet_though_their_names_resolve_to_loopback(tmp_path):
    require("ip", "unshare")
    trial = "ip link add name wire0 type veth peer name wire1; mount --bind /etc/hosts /etc/hosts"
    tried = subprocess.run(["unshare", "-nmu", "sh", "-ec", trial], capture_output=True, text=True)
    if tried.returncode:
        pytest.skip(f"this machine does not allow network namespaces: {tried.stderr.strip()}")
    faults = {rank: partial(node, rank, tmp_path) for rank in range(2)}
    job = Job(tmp_path / "run", ranks=2, faults=faults).succeed()
    assert [log.with_suffix(".out").read_text() for log in job.logs] == ["3.0\n3.0\n"] * 2
