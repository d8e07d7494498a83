"""Tensors that an earlier release stored, under today's names."""

from torch import Tensor, nn

#: How names began in format version 1, and how they begin now.
RENAMED = {
    "log_length": "feature_transforms.feature_length.log_length",
    "log_power": "feature_transforms.feature_power.log_power",
    "whitening.": "feature_transforms.whiten.",
    "classifier.": "classes.classifier.",
}


def upgraded_names(tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """For weights, and for optimizer state. A name that `model` has is a user's own, and stays."""
    own = tuple(model.state_dict())
    renamed = {old: new for old, new in RENAMED.items() if not any(name.startswith(old) for name in own)}
    return {
        next((name.replace(old, new, 1) for old, new in renamed.items() if name.startswith(old)), name): value
        for name, value in tensors.items()
    }
