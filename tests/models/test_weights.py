"""Checkpoints as people save them."""

import argparse
import re
import sys
import types
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from dist_msml.core.errors import UserError
from dist_msml.models.timm_models import TimmModel
from dist_msml.models.torch_file import read_torch_file
from dist_msml.models.weights import describe_file, read_weights, weights_file
from dist_msml.settings import DataSettings, ModelSettings

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before 1.6"])


def network(seed, depth=2):
    torch.manual_seed(seed)
    blocks = nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(depth)))
    return nn.Sequential(OrderedDict(stem=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), blocks=blocks))


def state(seed, prefix=""):
    return network(seed).state_dict(prefix=prefix)


def loaded(setting, module=None):
    module = module or network(9)
    read_weights(weights_file(str(setting))).load_into(module, "net")
    return module.state_dict()


def from_timm(setting, name="test_resnet", **options):
    weights = read_weights(weights_file(str(setting)))
    return TimmModel(name).build(ModelSettings(options=options), DataSettings(size=32), weights, False).model


@pytest.fixture
def saved(tmp_path):
    def save(content, zipped=True):
        torch.save(content, tmp_path / "last.pth", _use_new_zipfile_serialization=zipped)
        return tmp_path / "last.pth"

    return save


@FORMATS
def test_tensors_of_every_type_and_layout_read_as_they_were_saved(saved, zipped):
    base = torch.arange(24.0).view(4, 6)
    tensors = {"view": base[1:, ::2], "turned": base.T, "empty": torch.empty(0, 3), "one": torch.tensor(2)}
    tensors |= {str(kind): base.to(kind) for kind in (torch.half, torch.bfloat16, torch.double, torch.bool)}
    tensors |= {"parameter": nn.Parameter(base)} | ({"new": base.to(torch.uint16)} if zipped else {})
    torch.testing.assert_close(read_torch_file(saved(tensors, zipped)), tensors, rtol=0, atol=0)


@FORMATS
def test_whatever_lies_beside_the_weights_is_left_and_never_imported(saved, zipped, monkeypatch, capsys):
    script = types.ModuleType("training_script")
    script.Config = type("Config", (dict,), {"__module__": script.__name__})
    monkeypatch.setitem(sys.modules, script.__name__, script)
    config = script.Config(out=Path("runs"), seen={1, 2})
    config.parent = config
    content = {"params": state(0, "module.encoder.") | {"module.fc.weight": torch.ones(5, 4), "step": 3}}
    content |= {
        "best": np.float64(0.7),
        "curve": np.arange(3),
        "args": argparse.Namespace(a=1),
        "cfg": config,
    }
    path = saved(content | {"optimizer": {"state": {0: [torch.ones(1), torch.ones(1)]}}}, zipped)
    monkeypatch.delitem(sys.modules, script.__name__)
    torch.testing.assert_close(loaded(path), state(0))
    assert capsys.readouterr().err == (
        "Took 10 tensors under params.module.encoder from last.pth for net. "
        "Left 3: params.module.fc.weight, optimizer.*.\n"
    )
    monkeypatch.setenv("RANK", "1")
    loaded(path)
    assert not capsys.readouterr().err


@FORMATS
def test_containers_and_wrappers(saved, zipped):
    inner = {key.replace("blocks.", "blocks._orig_mod."): value for key, value in state(0).items()}
    for content in (network(0), {"net": network(0)}, [state(0), 3], state(0, "module."), inner):
        torch.testing.assert_close(loaded(saved(content, zipped)), state(0))
    wrapped = nn.Sequential(OrderedDict(encoder=network(9)))
    torch.testing.assert_close(loaded(saved(state(0, "model."), zipped), wrapped), state(0, "encoder."))


def test_several_networks(saved, tmp_path):
    for content in (
        {"model": state(1), "model_ema": state(0)},
        state(1, "net.") | state(0, "ema.module."),
        {"best": state(0), "last": state(0)},
        {"teacher": network(1, depth=3).state_dict(), "student": state(0)},
    ):
        torch.testing.assert_close(loaded(saved(content)), state(0))
    save_file(state(0, "encoder_q.") | state(1, "encoder_k."), tmp_path / "moco.safetensors")
    for path in (saved(state(0) | {"teacher": state(1, "module.")}), tmp_path / "moco.safetensors"):
        with pytest.raises(UserError, match="holds 2 networks") as refusal:
            loaded(path)
        choices = sorted(
            re.findall(r"model\.weights=(\S+)", str(refusal.value)), key=lambda c: c[-1] not in ".q"
        )
        for seed, choice in enumerate(choices):
            torch.testing.assert_close(loaded(choice), state(seed))
        assert len({describe_file(weights_file(choice)) for choice in choices}) == 2
        with pytest.raises(UserError, match="nothing under pupil"):
            loaded(f"{path}#pupil")


def test_another_network_is_refused(saved):
    lacking = {key: value for key, value in state(0).items() if key != "norm.running_var"}
    for content, cause in (
        ({"model": lacking}, "under model, it lacks norm.running_var"),
        (network(0, depth=3).state_dict(), "no place for blocks.2.weight"),
        (state(0) | {"stem.bias": torch.ones(5)}, r"stem.bias \(\[5\] there, \[4\] here\)"),
        ({"module.other.weight": torch.ones(1)}, "no place for other.weight"),
        ({"epoch": 3}, "holds no tensors"),
    ):
        with pytest.raises(UserError, match=cause):
            loaded(saved(content))


@FORMATS
def test_a_cut_file_is_refused(saved, zipped):
    path = saved(state(0), zipped)
    content = path.read_bytes()
    for cut in (content[:-4], content[: len(content) // 2], b"", b"<html>"):
        path.write_bytes(cut)
        with pytest.raises(UserError, match="is damaged"):
            loaded(path)


def test_a_timm_model_is_found_among_others(saved):
    student, teacher = (timm.create_model("test_resnet", num_classes=0) for _ in range(2))
    path = saved(
        {
            "student": student.state_dict(prefix="module.backbone.")
            | {"module.head.weight": torch.ones(2, 2)},
            "teacher": teacher.state_dict() | {"projector.0.weight": torch.ones(2, 2)},
        }
    )
    with pytest.raises(UserError, match="holds 2 networks"):
        from_timm(path)
    for name, model in (("student", student), ("teacher", teacher)):
        torch.testing.assert_close(from_timm(f"{path}#{name}").state_dict(), model.state_dict())
    deeper = student.state_dict() | {"layer1.1.conv1.weight": torch.ones(2, 2, 3, 3)}
    with pytest.raises(UserError, match=r"layer1\.1\.conv1"):
        from_timm(saved({"model": deeper}))


def test_timm_still_translates_its_authors_names(saved):
    options = {"depth": 1, "embed_dim": 12, "num_heads": 1}
    model = timm.create_model("deit3_small_patch16_224", img_size=32, num_classes=0, **options)
    content = {
        key.replace("ls1.gamma", "gamma_1").replace("ls2.gamma", "gamma_2"): v
        for key, v in model.state_dict().items()
    }
    opened = from_timm(saved({"net": content}), "deit3_small_patch16_224", **options)
    torch.testing.assert_close(opened.state_dict(), model.state_dict())
    with pytest.raises(UserError, match="reg_token"):
        path = saved(model.state_dict() | {"reg_token": torch.ones(1, 4, 12)})
        from_timm(path, "deit3_small_patch16_224", **options)
