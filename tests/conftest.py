import os
from pathlib import Path

import pytest

# Set before torch and wandb are imported, here and in every process that a test starts.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["DIST_MSML_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("DIST_MSML_TEST_DATA"):
        pytest.skip("DIST_MSML_TEST_DATA does not name a folder with Omniglot and the mini-ImageNet lists")
    return Path(os.environ["DIST_MSML_TEST_DATA"])
