"""Chooses the images of each episode. Episode i depends on the seed and on i, and on nothing else."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from dist_msml.core.streams import Stream, choose, uniforms
from dist_msml.settings import EpisodeSettings


class Draw(NamedTuple):
    """Some episodes, each [episodes, s + q]: the support images class by class, then shuffled queries."""

    rows: np.ndarray
    labels: np.ndarray
    #: Each image's place before the shuffle. Its augmentation is drawn for that place.
    places: np.ndarray


class Episodes:
    """The episodes of a pool whose rows run class by class, `counts[c]` of them for class c."""

    def __init__(self, counts: np.ndarray, shape: EpisodeSettings, seed: int, stream: Stream) -> None:
        self.counts, self.shape, self.seed, self.stream = counts, shape, seed, stream
        self.starts = np.cumsum(counts) - counts
        self.support = shape.ways * shape.shots
        self.images = shape.ways * (shape.shots + shape.queries)

    def draw(self, indices: Sequence[int]) -> Draw:
        ways, shots, s = self.shape.ways, self.shape.shots, self.support
        draws = uniforms(self.seed, self.stream, indices, ways + 2 * self.images - s)
        picks, lots = np.split(draws, [ways + self.images], axis=1)
        picks = picks.reshape(len(indices), ways, 1 + shots + self.shape.queries)
        classes = choose(picks[..., 0], len(self.counts))
        rows = self.starts[classes][..., None] + choose(picks[..., 1:], self.counts[classes])
        rows = np.hstack([rows[..., :shots].reshape(-1, s), rows[..., shots:].reshape(lots.shape)])
        labels = np.concatenate([np.arange(ways).repeat(count) for count in (shots, self.shape.queries)])
        # In class order, a query's position would give its label away.
        places = np.hstack([np.tile(np.arange(s), (len(indices), 1)), s + lots.argsort(1)])
        return Draw(np.take_along_axis(rows, places, 1), labels[places], places)

    def rows_of(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """The rows of any number of episodes, a few at a time."""
        return (self.draw(some).rows for some in batched(indices, 256))

    def turns(self, indices: Sequence[int], labels: np.ndarray) -> np.ndarray:
        """Quarter turns from 1 to 3 for images with these labels [episodes, images], one for each class."""
        by_class = 1 + (3 * uniforms(self.seed, Stream.TURNS, indices, self.shape.ways)).astype(np.int64)
        return np.take_along_axis(by_class, labels, 1)
