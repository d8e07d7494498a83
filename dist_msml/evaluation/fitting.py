"""Lets a method and its feature transforms measure what they need on the base classes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from dist_msml.core.errors import UserError
from dist_msml.core.plugins import is_plugin
from dist_msml.core.world import World
from dist_msml.data.identity import class_identities
from dist_msml.data.pool import Pool
from dist_msml.evaluation.checks import open_data
from dist_msml.evaluation.features import FeatureBank
from dist_msml.methods import Method
from dist_msml.runs.trained import TrainedRun, require_start
from dist_msml.settings import DataSettings

MOST_CLASSES, MOST_IMAGES = 128, 2048


def fit_on_base_classes(
    method: Method,
    pool: Pool,
    data: DataSettings,
    world: World,
    check_stop: Callable[[], None] = lambda: None,
) -> None:
    classes = pool.spread_classes(MOST_CLASSES)
    rows = [members[: MOST_IMAGES // len(classes)] for members in classes]
    features = FeatureBank(method.backbone, pool, rows, data, world, check_stop)[np.concatenate(rows)]
    counts = [len(members) for members in rows]
    with torch.no_grad():
        features = method.feature_transforms.fit(features, counts)
    method.fit_base_classes(features, counts)


def fitted(run: TrainedRun, world: World) -> TrainedRun:
    """The run on the device. A method or transform that is new to it is fitted on its base classes."""
    if run.other_method and not is_plugin(run.settings.method.name):
        require_start(run)
    run.method.to(world.device)
    if not run.unfitted:
        return run
    data = run.settings.data
    dataset = open_data(data.path)
    if dataset.data_hash != run.data_hash:
        dataset = open_data(run.data_path)
    if dataset.data_hash != run.data_hash:
        raise UserError(f"these settings need the run's base classes, and {run.data_path} has changed since")
    pool = Pool(dataset, data.training_splits, data, data.training_budget, world.device)
    fit_on_base_classes(run.method, pool, data, world)
    classes = sorted({*run.provenance.classes, *class_identities(dataset, data.training_splits)})
    return replace(run, provenance=replace(run.provenance, classes=classes), unfitted=False)
