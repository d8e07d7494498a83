import os

import pytest

from tests.cluster.jobs import LONG, Job
from tests.cluster.wandb_tools import Server


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch, tmp_path):
    """Ranks talk over loopback, and W&B sees nothing of the user's own set-up."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        if name not in ("WANDB_MODE", "WANDB_ERROR_REPORTING"):
            monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))


@pytest.fixture(scope="session")
def long_reference(tmp_path_factory):
    """An uninterrupted run of LONG on two ranks."""
    folder = tmp_path_factory.mktemp("long") / "run"
    Job(folder, ranks=2, base=LONG, env={"GLOO_SOCKET_IFNAME": "lo"}).succeed()
    return folder


@pytest.fixture
def server(monkeypatch):
    """A W&B server on loopback, which the user is logged in to."""
    with Server() as server:
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server
