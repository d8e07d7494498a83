"""Typed keys, recipes and overrides. Each method types its own keys: see `methods.resolve`."""

from dist_msml.settings.sections import (
    AugmentSettings,
    DataSettings,
    DeepSpeedSettings,
    EpisodeSettings,
    EvalSettings,
    MethodSettings,
    ModelSettings,
    PretrainSettings,
    ScheduleSettings,
    Settings,
    TrainSettings,
    WandbSettings,
)

__all__ = [
    "AugmentSettings",
    "DataSettings",
    "DeepSpeedSettings",
    "EpisodeSettings",
    "EvalSettings",
    "MethodSettings",
    "ModelSettings",
    "PretrainSettings",
    "ScheduleSettings",
    "Settings",
    "TrainSettings",
    "WandbSettings",
]
