"""The Python API is a guest in its caller's process."""

import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image

import dist_msml
from dist_msml.core.borrowed import borrowed
from dist_msml.core.world import World
from tests.support import tiny_run

BACKENDS = torch.backends
CALLERS = {
    "defaults": lambda: None,
    "old switches": lambda: torch.set_float32_matmul_precision("medium"),
    "new switch": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "one operation": lambda: setattr(BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
}


def state():
    return {
        "precision": BACKENDS._get_fp32_precision_state(),
        "cudnn": (BACKENDS.cudnn.enabled, BACKENDS.cudnn.benchmark, BACKENDS.cudnn.deterministic),
        "modes": (torch.get_num_threads(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "pillow": Image.MAX_IMAGE_PIXELS,
    }


@pytest.fixture(params=CALLERS)
def callers(request, monkeypatch):
    saved = BACKENDS._get_fp32_precision_state()
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    CALLERS[request.param]()
    yield
    BACKENDS._set_fp32_precision_state(saved)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run, images, and their probabilities under torch's defaults."""
    folder = tmp_path_factory.mktemp("guest")
    tiny_run(folder / "run", "pretrain.epochs=0", "train.steps=0")
    images = [folder / f"{number}.png" for number in range(4)]
    for path, pixels in zip(images, np.random.default_rng(0).integers(256, size=(4, 20, 20)), strict=True):
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    right = dist_msml.load(folder / "run", "device=cpu").adapt(images, "aabb").probabilities(images)
    return folder, images, right


def test_the_api_neither_changes_nor_follows_the_callers_settings(trained, callers):
    folder, images, right = trained
    with torch.autocast("cpu", torch.bfloat16):
        before = state()
        dist_msml.load(folder / "run", "device=cpu").adapt(images, "aabb").save(folder / "saved")
        classifier = dist_msml.Classifier.load(folder / "saved", device="cpu")
        for place, row in classifier.stream(images, pytest.fail):
            assert state() == before
            assert np.array_equal(row.softmax(-1), right[place])
        with pytest.raises(dist_msml.UserError):
            classifier.predict([folder / "saved"])
        assert state() == before


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_gpu_computes_as_asked_and_is_given_back(callers, deterministic, monkeypatch):
    current = [torch.device("cuda", 0)]

    @contextmanager
    def on(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", on)
    before, cudnn = state(), BACKENDS.cudnn
    with World(torch.device("cuda", 3), deterministic=deterministic).arithmetic():
        assert current[-1].index == 3
        assert (cudnn.deterministic, cudnn.benchmark) == (deterministic, not deterministic)
        assert cudnn.conv.fp32_precision == BACKENDS.cuda.matmul.fp32_precision == "ieee"
    assert state() == before and current[-1].index == 0


def test_threads_may_give_a_setting_back_in_any_order():
    before = Image.MAX_IMAGE_PIXELS
    first, second = (borrowed(Image, "MAX_IMAGE_PIXELS", 7) for _ in range(2))
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert Image.MAX_IMAGE_PIXELS == 7
    second.__exit__(None, None, None)
    assert before == Image.MAX_IMAGE_PIXELS
