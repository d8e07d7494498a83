"""The backbone that `fit` starts from, and the images that an earlier classifier brings."""

from collections.abc import Sequence
from pathlib import Path

import torch

from dist_msml.core.errors import UserError
from dist_msml.fitting.collection import Item, as_earlier, items_of, labels_of
from dist_msml.inference.classifier import Classifier, Learner, load
from dist_msml.inference.inputs import Picture
from dist_msml.inference.labelled import Label, flattened, require_two
from dist_msml.inference.opening import device_alone, is_saved_classifier
from dist_msml.methods import build_on, resolve
from dist_msml.models.transforms import TRANSFORMS
from dist_msml.settings.sections import UncheckedMethodSettings

Classes = dict[Label, list[Picture]]


def open_start(
    start: str | Path, classes: Classes, overrides: Sequence[str], trust_code: bool
) -> tuple[Learner, Classes, list[Item]]:
    """A learner whose inputs are features, the images to embed, and those that are embedded already."""
    _refuse_idle(overrides)
    if isinstance(start, Classifier):
        raise UserError("to add images to a classifier, `save` it, and give that file as `start`")
    earlier: list[Item] = []
    if is_saved_classifier(start):
        old = Classifier.load(
            Path(start).expanduser(), device=device_alone(start, overrides), trust_code=trust_code
        )
        learner, classes = old.learner, as_earlier(classes, old.classes)
        if learner.runner.on_features:
            earlier = items_of(old)
        else:
            for label, pixels in zip(labels_of(old), old.support.cpu().numpy(), strict=True):
                classes.setdefault(label, []).append(pixels)
    else:
        require_two(list(classes))
        learner = load(start, *overrides)
    learner = _without_head(learner)
    if not learner.runner.on_features:
        learner = learner.with_statistics(*flattened(classes))
    if hasattr(net := learner.method.backbone.net, "returns_detail"):
        width = learner.method.backbone.features
        net.returns_detail = len(earlier[0].features) > width if earlier else _has_detail(learner)  # type: ignore[assignment]
    return learner, classes, earlier


def _refuse_idle(overrides: Sequence[str]) -> None:
    used = (
        "device",
        "precision",
        "deterministic",
        "data.",
        "model.",
        *(f"method.{t.key}" for t in TRANSFORMS),
    )
    if idle := [word for word in overrides if not word.lstrip("-").startswith(used)]:
        raise UserError(
            f"{idle[0]}: `fit` has no use for this. It takes device, precision, and the keys of the "
            "backbone, its images and its feature transforms, such as data.size=112."
        )


def _without_head(learner: Learner) -> Learner:
    """The backbone and the feature transforms, under a method that has nothing else."""
    transforms = learner.method.feature_transforms
    keys = {step.key: getattr(learner.settings.method, str(step.key)) for step in transforms}
    own = UncheckedMethodSettings.model_validate({"name": "protonet", **keys})
    settings = resolve(learner.settings.model_copy(update={"method": own}))
    method = build_on(learner.method.backbone, settings)
    method.feature_transforms = transforms
    return Learner(method, settings)


@torch.no_grad()
def _has_detail(learner: Learner) -> bool:
    """Whether timm gives this model's earlier maps beside the very same features."""
    backbone = learner.method.backbone
    image = torch.rand(1, *backbone.image_shape, generator=torch.Generator().manual_seed(0)).to(
        learner.world.device
    )
    with learner.world.arithmetic():
        plain = backbone(image)
        backbone.net.returns_detail = True  # type: ignore[assignment]
        try:
            return bool((backbone(image)[:, : backbone.features] - plain).norm() <= 1e-3 * plain.norm())
        except (AttributeError, TypeError, ValueError, AssertionError, RuntimeError):
            return False
