"""Chooses the images of each episode. Episode i depends on the seed and on i, and on nothing else."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from dist_msml.settings import EpisodeSettings


class Stream(IntEnum):
    """Independent uses of one seed. The values are part of what a checkpoint means: never renumber."""

    TRAIN = 0
    TRAIN_NOISE = 1
    VAL = 2
    TEST = 3
    PRETRAIN_ORDER = 4
    PRETRAIN_NOISE = 5
    CALIBRATION = 6
    TURNS = 7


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


class Episodes:
    """The episodes of a pool whose rows run class by class, `counts[c]` of them for class c."""

    def __init__(self, counts: np.ndarray, shape: EpisodeSettings, seed: int, stream: Stream) -> None:
        self.counts, self.shape, self.seed, self.stream = counts, shape, seed, stream
        self.starts = np.cumsum(counts) - counts
        self.support_labels = np.repeat(np.arange(shape.ways), shape.shots)
        self.query_labels = np.repeat(np.arange(shape.ways), shape.queries)
        self.images = shape.ways * (shape.shots + shape.queries)

    def rows(self, indices: Sequence[int]) -> np.ndarray:
        """[len(indices), s + q] pool rows: the support images class by class, then the queries likewise."""
        ways, shots, queries = self.shape.ways, self.shape.shots, self.shape.queries
        draws = uniforms(self.seed, self.stream, indices, ways, 1 + shots + queries)
        classes = choose(draws[..., 0], len(self.counts))
        rows = self.starts[classes][..., None] + choose(draws[..., 1:], self.counts[classes])
        support = rows[..., :shots].reshape(-1, ways * shots)
        return np.concatenate([support, rows[..., shots:].reshape(-1, ways * queries)], axis=1)

    def turns(self, indices: Sequence[int]) -> np.ndarray:
        """[len(indices), s + q] quarter turns, from 1 to 3, the same for all of a class in an episode."""
        by_class = 1 + (3 * uniforms(self.seed, Stream.TURNS, indices, self.shape.ways)).astype(np.int64)
        return by_class[:, np.concatenate([self.support_labels, self.query_labels])]
