"""Few-shot methods by name, one to a file."""

import torch

from dist_msml.core.errors import UserError
from dist_msml.core.plugins import load_plugin
from dist_msml.data.tasks import Tasks
from dist_msml.methods.base import FeatureMethod, Method
from dist_msml.methods.metasgd import MetaSGD
from dist_msml.methods.msml import MSML
from dist_msml.methods.protonet import ProtoNet
from dist_msml.models import build_backbone
from dist_msml.settings import Settings

__all__ = ["FeatureMethod", "Method", "Tasks", "build_method"]

METHODS: dict[str, type[Method]] = {"msml": MSML, "metasgd": MetaSGD, "protonet": ProtoNet}


def build_method(settings: Settings, pretrained: bool = True) -> Method:
    """The method with its backbone, on the CPU, initialised from the seed alone.

    Without `pretrained`, outside weights are not fetched: the caller has a run's own to load.
    """
    name = settings.method.name
    kind = load_plugin(name) if ":" in name else METHODS.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UserError(f"method.name={name} is none of {', '.join(METHODS)}, or FILE.py:NAME of a Method")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        backbone = build_backbone(settings, pretrained)
        backbone.choose_trainable(settings.train.backbone)
        return kind(backbone, settings)
