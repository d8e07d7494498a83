"""Random numbers without state: every draw is a function of a seed, a stream and an index."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """Independent uses of one seed. The values are part of what a checkpoint means: never renumber."""

    TRAIN = 0
    TRAIN_NOISE = 1
    VAL = 2
    TEST = 3
    PRETRAIN_ORDER = 4
    PRETRAIN_NOISE = 5
    CALIBRATION = 6
    ROTATIONS = 7
    RELATED = 8
    ONE_CLASS = 9


def uniforms(seed: int, stream: Stream, indices: Sequence[int], *shape: int) -> np.ndarray:
    """[len(indices), *shape] numbers in [0, 1); those of an index do not depend on the other indices."""
    values = np.empty((len(indices), *shape))
    for row, index in zip(values, indices, strict=True):
        np.random.default_rng([stream, index, seed]).random(out=row)
    return values


def choose(draws: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    """Turn uniforms [..., k] into k distinct integers below counts [...], in time independent of counts."""
    k = draws.shape[-1]
    picks = (draws * (np.expand_dims(counts, -1) - np.arange(k))).astype(np.int64)
    # Pick t is a place among what the earlier picks left. Putting those back, last first, decodes it.
    for t in range(k - 2, -1, -1):
        picks[..., t + 1 :] += picks[..., t + 1 :] >= picks[..., t, None]
    return picks
