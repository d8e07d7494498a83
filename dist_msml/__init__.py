"""Few-shot image classification by meta-learning."""

# torch takes seconds to load
__lazy_modules__ = ["dist_msml.api", "dist_msml.core.errors", "dist_msml.inference.classifier"]

from dist_msml.api import Result, run, score
from dist_msml.core.errors import UserError
from dist_msml.inference.classifier import Classifier, Learner, Prediction, load

__all__ = ["Classifier", "Learner", "Prediction", "Result", "UserError", "load", "run", "score"]
