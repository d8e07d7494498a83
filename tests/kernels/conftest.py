import importlib.util
import os

import pytest
import torch

# Triton reads this when it is first imported, which torchvision and PyTorch's optimizers bring about too.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def geoopt():
    """geoopt decorates its helpers with torch.jit.script, which newer PyTorch lacks. They run without it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.jit, "script", lambda function: function, raising=False)
        return importlib.import_module("geoopt")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
