"""Backbones by name, and the preprocessing that each expects."""

import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from dist_msml.core.errors import UserError
from dist_msml.core.plugins import load_plugin
from dist_msml.models.backbone import Backbone
from dist_msml.models.conv4 import Conv4
from dist_msml.models.resnet12 import ResNet12
from dist_msml.models.weights import RANDOM, describe_file, read_weights, weights_file
from dist_msml.models.wrn import WideResNet
from dist_msml.settings import Settings

if TYPE_CHECKING:
    from dist_msml.models.timm_models import TimmModel

NETWORKS: dict[str, Callable[..., nn.Module]] = {"conv4": Conv4, "resnet12": ResNet12}
WRN = r"wrn-(\d+)-(\d+)"


def preprocessing(settings: Settings) -> dict[str, Any]:
    """A value for each of the `data` settings that may be left to the backbone."""
    data = settings.data
    if entry := _timm_model(settings.model.backbone):
        defaults = entry.preprocessing(data)
    else:
        size = data.size or min(84, data.resize or 84)
        defaults = {
            "data.size": size,
            "data.resize": size,
            "data.interpolation": "bilinear",
            "data.mean": [0.45],
            "data.std": [0.27],
        }
    return {key: getattr(data, key.removeprefix("data.")) or value for key, value in defaults.items()}


def build_backbone(settings: Settings, pretrained: bool = True) -> Backbone:
    """Without `pretrained`, neither the network nor `model.weights` is read: the caller has the weights."""
    model, size = settings.model, settings.data.size
    assert size
    path = weights_file(model.weights)
    weights = read_weights(path) if path and pretrained else None
    bare = weights if weights and not weights.from_run else None
    origin = (describe_file(path) if weights else path.name) if path else None
    if entry := _timm_model(model.backbone):
        net = entry.build(model, settings.data, bare, download=pretrained and not model.weights)
        origin = origin or (None if model.weights == RANDOM else f"timm/{entry.name}")
    else:
        net = _build_network(settings)
        if bare:
            bare.load_into(net, model.backbone)
    backbone = Backbone(net, model.norm, settings.data.channels, size, origin, model.mirror)
    if weights and weights.from_run:
        weights.load_into(backbone, model.backbone)
        backbone.seen_classes = weights.classes
    return backbone


def is_plugin(name: str) -> bool:
    """Whether the name of a backbone or method is the address of a user's own code."""
    return ":" in name and not name.startswith(("timm:", "hf-hub:"))


def _timm_model(name: str) -> "TimmModel | None":
    if name in NETWORKS or re.fullmatch(WRN, name) or is_plugin(name):
        return None
    from dist_msml.models.timm_models import TimmModel  # timm takes seconds to import

    return TimmModel(name)


def _build_network(settings: Settings) -> nn.Module:
    model, data = settings.model, settings.data
    offered: dict[str, Any] = {"channels": data.channels, "size": data.size, "dropout": model.dropout}
    make: Callable[..., nn.Module]
    if match := re.fullmatch(WRN, model.backbone):
        make = WideResNet
        offered |= {"depth": int(match[1]), "width": int(match[2])}
    else:
        make = NETWORKS.get(model.backbone) or load_plugin(model.backbone)
    signature = inspect.signature(make)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(**arguments, **model.options)
    except TypeError as error:
        raise UserError(f"model.options do not fit {model.backbone}: {error}") from None
    return make(**arguments, **model.options)
