"""Few-shot image classification by meta-learning."""

# torch takes seconds to load
__lazy_modules__ = [
    "dist_msml.api",
    "dist_msml.core.errors",
    "dist_msml.inference.classifier",
    "dist_msml.photos",
]

from dist_msml.api import Result, run, score
from dist_msml.core.errors import UserError
from dist_msml.inference.classifier import Classifier, Learner, Prediction, load
from dist_msml.photos import export_onnx, fit_classifier

__all__ = [
    "Classifier",
    "Learner",
    "Prediction",
    "Result",
    "UserError",
    "export_onnx",
    "fit_classifier",
    "load",
    "run",
    "score",
]
