"""The episodes of meta-training, which may be harder or more varied than those of a test."""

from collections.abc import Hashable, Sequence

import numpy as np

from dist_msml.core.streams import Stream, uniforms
from dist_msml.data.episodes import Episodes
from dist_msml.settings import EpisodeSettings, TrainSettings

CONCENTRATION = 2.0
ONE_CLASS = 1 / 16  # of uneven episodes


class TrainingEpisodes(Episodes):
    """`families` says which classes are related, such as the characters of one alphabet.

    With `uneven`, the queries are uneven whatever the shape says, and at times all of one class.
    """

    def __init__(
        self,
        counts: np.ndarray,
        families: Sequence[Hashable],
        shape: EpisodeSettings,
        seed: int,
        settings: TrainSettings,
        uneven: bool = False,
    ) -> None:
        if uneven:
            shape = shape.model_copy(update={"query_dirichlet": shape.query_dirichlet or CONCENTRATION})
        super().__init__(counts, shape, seed, Stream.TRAIN)
        # A class's images lie in the order of their hashes, so its first few are a fair sample.
        self.counts = counts.clip(max=settings.images_per_class)
        numbers = {family: number for number, family in enumerate(dict.fromkeys(families))}
        self.families = np.array([numbers[family] for family in families])
        self.related, self.one_class = settings.related, ONE_CLASS * uneven

    def rotations(self, indices: Sequence[int], labels: np.ndarray) -> np.ndarray:
        """Rotations of 1 to 3 times 90 degrees, one for each class, for these labels [episodes, images]."""
        by_class = 1 + (3 * uniforms(self.seed, Stream.ROTATIONS, indices, self.shape.ways)).astype(np.int64)
        return np.take_along_axis(by_class, labels, 1)

    def _uniforms(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A related episode takes its classes from as few families as it can."""
        classes, picks, lots = super()._uniforms(indices)
        if not self.related:
            return classes, picks, lots
        draws = uniforms(self.seed, Stream.RELATED, indices, 2 * len(self.counts) + 1)
        for row in np.flatnonzero(draws[:, 0] < self.related):
            by_class, by_family = draws[row, 1:].reshape(2, -1)
            # A family comes as early as its earliest class, so every class is about equally likely.
            order = np.ones_like(by_family)
            np.minimum.at(order, self.families, by_family)
            classes[row] = np.lexsort((by_class, order[self.families]))[: self.shape.ways]
        return classes, picks, lots

    def _uneven(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        shares, more = super()._uneven(indices)
        alone = uniforms(self.seed, Stream.ONE_CLASS, indices, 1) < self.one_class
        return np.where(alone, shares == shares.max(1, keepdims=True), shares), more
