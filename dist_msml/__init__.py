"""Few-shot image classification by meta-learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dist_msml.classifier import Classifier, Learner, Prediction, load
    from dist_msml.errors import UserError

__all__ = ["Classifier", "Learner", "Prediction", "UserError", "load"]


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that a command can answer before torch has loaded."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("dist_msml.errors" if name == "UserError" else "dist_msml.classifier"), name)
