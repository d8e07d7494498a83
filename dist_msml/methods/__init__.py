"""Few-shot methods by name, one to a file."""

import torch

from dist_msml.core.errors import UserError
from dist_msml.core.plugins import is_plugin, load_plugin
from dist_msml.data.tasks import Tasks
from dist_msml.methods.alpha_tim import AlphaTIM
from dist_msml.methods.base import FeatureMethod, Losses, Method
from dist_msml.methods.baseline_plus import BaselinePlus
from dist_msml.methods.bd_cspn import BDCSPN
from dist_msml.methods.feat import FEAT
from dist_msml.methods.frn import FRN
from dist_msml.methods.keys import options_checked, typed_settings
from dist_msml.methods.laplacianshot import LaplacianShot
from dist_msml.methods.logistic import Logistic
from dist_msml.methods.matching import MatchingNetwork
from dist_msml.methods.meta_baseline import MetaBaseline
from dist_msml.methods.metasgd import MetaSGD
from dist_msml.methods.msml import MSML
from dist_msml.methods.mtl import MTL
from dist_msml.methods.protonet import ProtoNet
from dist_msml.methods.pt_map import PTMAP
from dist_msml.methods.r2d2 import R2D2
from dist_msml.methods.relation import RelationNetwork
from dist_msml.methods.reptile import Reptile
from dist_msml.methods.simpleshot import SimpleShot
from dist_msml.methods.soft_kmeans import SoftKMeans
from dist_msml.methods.tim import TIM
from dist_msml.models import build_backbone, preprocessing
from dist_msml.models.backbone import Backbone
from dist_msml.models.trainable import choose_trainable
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings import MethodSettings, Settings
from dist_msml.settings.values import replace

__all__ = [
    "FeatureMethod",
    "Losses",
    "Method",
    "MethodSettings",
    "Tasks",
    "TransformSettings",
    "build_method",
    "meta_trains",
    "resolve",
]

METHODS: dict[str, type[Method]] = {
    "msml": MSML,
    "metasgd": MetaSGD,
    "protonet": ProtoNet,
    "simpleshot": SimpleShot,
    "logistic": Logistic,
    "baseline++": BaselinePlus,
    "tim": TIM,
    "alpha-tim": AlphaTIM,
    "pt-map": PTMAP,
    "bd-cspn": BDCSPN,
    "laplacianshot": LaplacianShot,
    "soft-kmeans": SoftKMeans,
    "meta-baseline": MetaBaseline,
    "r2d2": R2D2,
    "matching": MatchingNetwork,
    "relation": RelationNetwork,
    "feat": FEAT,
    "frn": FRN,
    "reptile": Reptile,
    "mtl": MTL,
}


def resolve(settings: Settings) -> Settings:
    """With the method's keys checked, and with every default that the method or the backbone gives."""
    own = typed_settings(method_class(settings.method.name).settings_type, settings.method)
    if settings.model.norm != "frozen" and "centre" in type(own).model_fields.keys() - own.model_fields_set:
        own = own.model_copy(update={"centre": False})  # the base classes have no features outside a task
    return replace(settings.model_copy(update={"method": own}), preprocessing(settings.model, settings.data))


def meta_trains(settings: Settings) -> bool:
    return method_class(settings.method.name).meta_trains


def build_method(settings: Settings, pretrained: bool = True) -> Method:
    """The method with its backbone, on the CPU, initialised from the seed alone.

    Without `pretrained`, outside weights are not fetched: the caller has a run's own to load.
    """
    settings = resolve(settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        backbone = build_backbone(settings.model, settings.data, pretrained)
        choose_trainable(backbone, settings.train.backbone)
        return build_on(backbone, settings)


def build_on(backbone: Backbone, settings: Settings) -> Method:
    """`settings` are resolved."""
    kind = method_class(settings.method.name)
    backbone.keep_map(kind.spatial)
    with options_checked(settings.method) as own:
        method = kind(backbone, settings.model_copy(update={"method": own}))
    if method.fits_base_classes and not backbone.task_independent:
        fitted = [f"method.{step.key}=true" for step in method.feature_transforms if step.fitted]
        raise UserError(f"{' and '.join(fitted) or own.name} needs model.norm=frozen")
    return method


def method_class(name: str) -> type[Method]:
    kind = load_plugin(name) if is_plugin(name) else METHODS.get(name)
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UserError(f"method.name={name} is none of {', '.join(METHODS)}, or FILE.py:NAME of a Method")
    return kind
