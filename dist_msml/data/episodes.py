"""Chooses the images of each episode. Episode i depends on the seed and on i, and on nothing else."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from dist_msml.core.streams import Stream, choose, uniforms
from dist_msml.settings import EpisodeSettings

UNEVEN = 1  # sets the generator of uneven queries apart from the episode's own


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
        shots, s = self.shape.shots, self.support
        classes, picks, lots = self._uniforms(indices)
        sizes = np.full(classes.shape, self.shape.queries)
        if self.shape.query_dirichlet:
            shares, more = self._uneven(indices)
            sizes = _apportion(shares, self.counts[classes] - shots, self.images - s)
            picks = np.concatenate([picks, more], -1)[..., : shots + sizes.max(initial=0)]
        rows = self.starts[classes][..., None] + choose(picks, self.counts[classes])
        asked = np.arange(rows.shape[-1] - shots) < sizes[..., None]
        rows = np.hstack([rows[..., :shots].reshape(-1, s), rows[..., shots:][asked].reshape(lots.shape)])
        known = np.tile(np.arange(s), (len(indices), 1))
        labels = np.hstack([known // shots, asked.nonzero()[1].reshape(lots.shape)])
        # In class order, a query's position would give its label away.
        places = np.hstack([known, s + lots.argsort(1)])
        return Draw(np.take_along_axis(rows, places, 1), np.take_along_axis(labels, places, 1), places)

    def facts(self, count: int) -> dict[str, Any]:
        """What a result on the first `count` episodes says of them, beside their shape."""
        if not self.shape.query_dirichlet:
            return {"episode_seed": self.seed}
        capped = 0
        for some in batched(range(count), 256):
            wanted = self._uneven(some)[0] * (self.images - self.support)
            capped += int((wanted > self.counts[self._uniforms(some)[0]] - self.shape.shots).any(1).sum())
        return {"episode_seed": self.seed, "capped_episodes": capped}

    def rows_of(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        """The rows of any number of episodes, a few at a time."""
        return (self.draw(some).rows for some in batched(indices, 256))

    def _uniforms(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The classes [episodes, ways], and the uniforms that pick their images and shuffle the queries."""
        ways = self.shape.ways
        draws = uniforms(self.seed, self.stream, indices, ways + 2 * self.images - self.support)
        picks, lots = np.split(draws, [ways + self.images], axis=1)
        picks = picks.reshape(len(indices), ways, 1 + self.images // ways)
        return choose(picks[..., 0], len(self.counts)), picks[..., 1:], lots

    def _uneven(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each class's share of the queries, and uniforms for those beyond an even share.

        They have a generator of their own, so the classes and the support are those of the even episode.
        """
        ways, concentration = self.shape.ways, self.shape.query_dirichlet
        shares = np.empty((len(indices), ways))
        more = np.empty((len(indices), ways, (ways - 1) * self.shape.queries))
        for row, index in enumerate(indices):
            generator = np.random.default_rng([self.stream, index, self.seed, UNEVEN])
            shares[row] = generator.dirichlet(np.full(ways, concentration))
            generator.random(out=more[row])
        return shares, more


def _apportion(shares: np.ndarray, room: np.ndarray, total: int) -> np.ndarray:
    """Whole numbers [episodes, ways] that sum to `total`. What a class has no `room` for goes to the rest."""
    shares, full = shares + 1e-12, np.zeros(shares.shape, bool)
    while True:
        free = np.where(full, 0, shares)
        left = total - (room * full).sum(1, keepdims=True)
        exact = np.where(full, room, left * free / free.sum(1, keepdims=True).clip(1e-300))
        if not (exact > room).any():
            break
        full |= exact > room
    whole = exact.astype(np.int64)
    by_remainder = (whole - exact).argsort(1, kind="stable").argsort(1)
    return whole + (by_remainder < total - whole.sum(1, keepdims=True))
