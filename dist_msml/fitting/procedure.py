"""`fit` from start to end."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_msml.core.hardware import torch_settings
from dist_msml.fitting.collection import Item, gather, hash_table
from dist_msml.fitting.cross_validation import CrossValidation
from dist_msml.fitting.estimate import estimate
from dist_msml.fitting.folds import deal, near_duplicates
from dist_msml.fitting.start import Classes, open_start
from dist_msml.inference.classifier import Classifier, Fit, Learner
from dist_msml.inference.fitted_head import views_of
from dist_msml.inference.labelled import require_two


class Fitted(NamedTuple):
    classifier: Classifier
    #: Class by class, with each one's class number and held-out logits.
    items: list[Item]
    labels: Tensor
    held_out: Tensor


def fit(classes: Classes, start: str | Path, overrides: Sequence[str], trust_code: bool = False) -> Fitted:
    learner, classes, earlier = open_start(start, classes, overrides, trust_code)
    return fit_items(learner, gather(learner, classes, earlier))


@torch.no_grad()
def fit_items(learner: Learner, items: list[Item]) -> Fitted:
    classes = list(dict.fromkeys(item.label for item in items))
    require_two(classes)
    numbers = {label: number for number, label in enumerate(classes)}
    # In an order that depends on neither the files' names nor when each was added.
    items = sorted(items, key=lambda item: (numbers[item.label], item.hash))
    labels, hashes = torch.tensor([numbers[item.label] for item in items]), hash_table(items)
    seen, features = hashes[:, 2].bool().numpy(), torch.stack([item.features for item in items])
    with learner.world.arithmetic():
        views = [view.cpu() for view in views_of(features.to(learner.world.device), learner.method)]
    with torch_settings(torch.device("cpu"), exact=True, deterministic=False):
        groups = near_duplicates(views[0], labels, hashes[:, 1].numpy().view(np.uint64))
        outcome = CrossValidation(views, labels, groups, deal(groups, labels.numpy(), seen)).run()
    found: dict[str, Any] = estimate(outcome.held_out, labels.numpy(), groups, classes, int(seen.sum()))
    numbers_kept = {"power": outcome.choice.power, "threshold": outcome.threshold}
    tensors = {name: torch.tensor(value) for name, value in numbers_kept.items()} | outcome.head._asdict()
    record = Fit(
        tensors | {"hashes": hashes},
        [item.name for item in items],
        found | {"chosen": outcome.choice._asdict()},
    )
    classifier = Classifier(learner, classes, labels.bincount().numpy(), features, record)
    return Fitted(classifier, items, labels, outcome.held_out)
