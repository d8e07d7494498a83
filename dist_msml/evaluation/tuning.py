"""Which settings a comparison tries, and on which classes."""

import math
import random
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from dist_msml.core.errors import UserError
from dist_msml.data.dataset import Dataset
from dist_msml.data.identity import class_identities, seen_classes
from dist_msml.evaluation.checks import Need, check_episodes
from dist_msml.settings import EpisodeSettings

Trial = dict[str, Any]


def draw_trials(space: dict[str, tuple[Any, ...]], start: Trial, budget: int) -> list[Trial]:
    """Changes to the settings `start`: none, then points of the grid at random. A larger budget only adds."""
    choices = {f"method.{key}": values for key, values in space.items() if values}
    draws, tried, trials = random.Random(0), set[tuple[int, ...]](), [Trial()]
    while len(trials) < budget and len(tried) < math.prod(map(len, choices.values())):
        tried.add(point := tuple(draws.randrange(len(values)) for values in choices.values()))
        picked = {key: values[at] for (key, values), at in zip(choices.items(), point, strict=True)}
        trial = {key: value for key, value in picked.items() if key not in start or start[key] != value}
        if trial not in trials:
            trials.append(trial)
    return trials


def tuning_data(
    candidates: Iterable[Dataset], tested: Dataset, seen: Sequence[str], shapes: Sequence[EpisodeSettings]
) -> Dataset | None:
    """The first whose validation classes fill these tasks, and are neither `seen` nor among those tested."""
    for dataset in candidates:
        if "val" not in dataset.splits or seen_classes(dataset, "val", seen):
            continue
        foreign = dataset.data_hash != tested.data_hash and "test" in tested.splits
        if foreign and seen_classes(tested, "test", class_identities(dataset, ["val"])):
            continue
        with suppress(UserError):
            for shape in shapes:
                check_episodes(dataset, [Need(["val"], shape)])
            return dataset
    return None
