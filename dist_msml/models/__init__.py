"""Backbones by name, and the preprocessing that each expects."""

__lazy_modules__ = ["dist_msml.models.timm_models"]  # timm takes seconds to import

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from dist_msml.core.errors import UserError
from dist_msml.core.plugins import code_hash, is_plugin, load_plugin
from dist_msml.models.backbone import Backbone
from dist_msml.models.conv4 import Conv4
from dist_msml.models.resnet12 import ResNet12
from dist_msml.models.timm_models import TimmModel
from dist_msml.models.weights import RANDOM, describe_file, read_weights, weights_file
from dist_msml.models.wrn import WideResNet
from dist_msml.settings import DataSettings, ModelSettings

#: Our networks, by a pattern of their names. Its named groups are integer arguments.
NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "conv4": Conv4,
    "resnet12": ResNet12,
    r"wrn-(?P<depth>\d+)-(?P<width>\d+)(-(?P<features>\d+))?": WideResNet,
}


def preprocessing(model: ModelSettings, data: DataSettings) -> dict[str, Any]:
    """A value for each of the `data` settings that may be left to the backbone."""
    if _network(model.backbone):
        size = data.size or min(84, data.resize or 84)
        defaults = {
            "data.size": size,
            "data.resize": size,
            "data.interpolation": "bilinear",
            "data.mean": [0.45],
            "data.std": [0.27],
        }
    else:
        defaults = TimmModel(model.backbone).preprocessing(data)
    return {key: getattr(data, key.removeprefix("data.")) or value for key, value in defaults.items()}


def build_backbone(model: ModelSettings, data: DataSettings, pretrained: bool = True) -> Backbone:
    """Without `pretrained`, neither the network nor `model.weights` is read: the caller has the weights."""
    assert data.size
    path = weights_file(model.weights)
    weights = read_weights(path) if path and pretrained else None
    bare = weights if weights and not weights.from_run else None
    origin = (describe_file(path) if weights else path.name) if path else None
    if make := _network(model.backbone):
        net = _built(make, model, data)
        if bare:
            bare.load_into(net, model.backbone)
    else:
        entry = TimmModel(model.backbone)
        net = entry.build(model, data, bare, download=pretrained and not model.weights)
        origin = origin or (None if model.weights == RANDOM else f"timm/{entry.name}")
    backbone = Backbone(net, model.norm, data.channels, data.size, origin, model.mirror)
    backbone.definition = f"{model.model_dump_json(exclude={'weights'})} {code_hash([model.backbone])}"
    if weights and weights.from_run:
        weights.load_into(backbone, model.backbone)
        backbone.seen_classes = weights.classes
    return backbone


def _network(name: str) -> Callable[..., nn.Module] | None:
    """What makes the network of this name, unless it is left to timm."""
    for pattern, make in NETWORKS.items():
        if match := re.fullmatch(pattern, name):
            return partial(make, **{key: int(value) for key, value in match.groupdict().items() if value})
    return load_plugin(name) if is_plugin(name) else None


def _built(make: Callable[..., nn.Module], model: ModelSettings, data: DataSettings) -> nn.Module:
    signature = inspect.signature(make)
    offered = {"channels": data.channels, "size": data.size, "dropout": model.dropout}
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(**arguments, **getattr(make, "keywords", {}), **model.options)
    except TypeError as error:
        raise UserError(
            f"model.options do not fit {model.backbone} ({error}); model.options=None clears them"
        ) from None
    return make(**arguments, **model.options)
