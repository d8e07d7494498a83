"""Backbones by name, and the preprocessing that each expects."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from dist_msml.errors import UserError
from dist_msml.models.backbone import Backbone
from dist_msml.models.conv4 import Conv4
from dist_msml.models.wrn import WideResNet
from dist_msml.plugins import load_plugin
from dist_msml.settings import Settings


def preprocessing(settings: Settings) -> dict[str, Any]:
    """A value for each of the `data` settings that may be left to the backbone."""
    data = settings.data
    size = data.size or min(84, data.resize or 84)
    return {
        "data.size": size,
        "data.resize": data.resize or size,
        "data.interpolation": data.interpolation or "bilinear",
        "data.mean": data.mean or [0.45],
        "data.std": data.std or [0.27],
    }


def build_backbone(settings: Settings, pretrained: bool = True) -> Backbone:
    model, channels, size = settings.model, settings.data.channels, settings.data.size
    assert size
    offered: dict[str, Any] = {"channels": channels, "size": size, "dropout": model.dropout}
    make: Callable[..., nn.Module]
    if match := re.fullmatch(r"wrn-(\d+)-(\d+)", model.backbone):
        make = WideResNet
        offered |= {"depth": int(match[1]), "width": int(match[2])}
    elif model.backbone == "conv4":
        make = Conv4
    elif ":" in model.backbone:
        make = load_plugin(model.backbone)
    else:
        raise UserError(f"model.backbone={model.backbone} is none of conv4, wrn-DEPTH-WIDTH or FILE.py:NAME")
    signature = inspect.signature(make)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(**arguments, **model.options)
    except TypeError as error:
        raise UserError(f"model.options do not fit {model.backbone}: {error}") from None
    return Backbone(make(**arguments, **model.options), model.norm, channels, size)
