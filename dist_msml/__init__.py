"""Few-shot image classification by meta-learning."""

__lazy_modules__ = ["dist_msml.core.errors", "dist_msml.inference.classifier"]  # torch takes seconds to load

from dist_msml.core.errors import UserError
from dist_msml.inference.classifier import Classifier, Learner, Prediction, load

__all__ = ["Classifier", "Learner", "Prediction", "UserError", "load"]
