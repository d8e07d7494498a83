import importlib.util
import os
import sys

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # Collecting other tests may have imported Triton already, through torchvision or torch._dynamo.
    # Its own library (tl.sum, tl.zeros) is then defined for the compiler, and has to be defined again.
    if triton := sys.modules.get("triton"):
        for module in triton.language, triton.language.standard:
            for name, function in list(vars(module).items()):
                if isinstance(function, triton.JITFunction):
                    setattr(module, name, triton.jit(function.fn))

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
