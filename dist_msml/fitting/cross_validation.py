"""Chooses a head and its temperature by cross-validation, and scores that whole procedure by a nested one."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_msml.fitting.estimate import speaks_for_all
from dist_msml.fitting.folds import FOLDS
from dist_msml.fitting.whitened_means import Linear, whitened_means
from dist_msml.inference.fitted_head import side_by_side

# The first of each is the default. All were chosen on base classes, as in `whitened_means`.
RIDGES = (0.01, 0.1, 0.001)
DETAIL_WEIGHTS = (0.6, 0.0, 1.2)
POWERS = (0.5, 1.0)  # for features that are never negative
DOUBT = 2.0  # nats by which another choice must beat the default
SCALES = torch.logspace(-1, 2.2, 41)  # inverse temperatures
USUAL_SCALE = 12.0
ONE_SHOT_SCALE = 19.0  # where no image can be held out
CAUTION = 0.95  # a choice looks better on the images that made it than it is
KEPT = 0.95  # of the images of known classes, by `predict --unknown`
FEWEST = 8  # held-out images for that threshold
MOST_LOGITS = 200_000  # of a fold, for choosing


class Choice(NamedTuple):
    power: float
    detail_weight: float
    ridge: float


class Outcome(NamedTuple):
    choice: Choice
    head: Linear
    threshold: float
    #: [images, classes], each from a fit and a choice that never saw it. NaN where it could not be held out.
    held_out: Tensor


class CrossValidation:
    """`views` are [images, features] each. Near-duplicates share a group and a fold, and count as one."""

    def __init__(self, views: list[Tensor], labels: Tensor, groups: np.ndarray, folds: np.ndarray) -> None:
        self.views, self.labels, self.folds = views, labels, torch.from_numpy(folds)
        self.classes = int(labels.max()) + 1
        self.shares = torch.from_numpy(1 / np.bincount(groups)[groups]).float()
        powers = POWERS if views[0].min() >= 0 else (1.0,)
        self.rows = {power: side_by_side(views, torch.tensor(power)) for power in powers}
        self.spaces = list(product(powers, DETAIL_WEIGHTS if len(views) > 1 else (0.0,)))
        self.choices = [Choice(*space, ridge) for space in self.spaces for ridge in RIDGES]

    def run(self) -> Outcome:
        folds = [fold for fold in range(FOLDS) if (self.folds == fold).any()]
        nothing = torch.zeros(len(self.choices), len(SCALES))
        inner = dict.fromkeys(folds, nothing)
        for one, other in combinations(folds, 2):  # one fit without both serves the choice for each
            heads = list(self._heads(one, other))
            inner[one] = inner[one] + self._losses(heads, other)
            inner[other] = inner[other] + self._losses(heads, one)
        held_out, outer = torch.full((len(self.labels), self.classes), torch.nan), nothing
        tops = [torch.empty(len(self.choices), 0)]
        for fold in folds:
            heads, (best, scale) = list(self._heads(fold)), self._best(inner[fold])
            images = self._scorable(heads[0], fold)
            held_out[images] = scale * self._logits(heads, best, images)
            outer = outer + self._losses(heads, fold)
            tops.append(torch.stack([self._logits(heads, at, images).amax(1) for at in range(len(heads))]))
        best, scale = self._best(outer)
        head, top = list(self._heads())[best], torch.cat(tops, 1)[best].sort().values
        scored, threshold = ~held_out[:, 0].isnan(), np.nan
        if self.shares[scored].sum() > FEWEST - 0.5 and speaks_for_all(
            len(self.labels[scored].unique()), self.classes
        ):
            threshold = scale * float(top[max(0, int((1 - KEPT) * (len(top) + 1)) - 1)])
        return Outcome(
            self.choices[best], Linear(scale * head.weight, scale * head.bias), threshold, held_out
        )

    def _heads(self, *without: int) -> Iterator[Linear]:
        """One for each choice, on the rows of its power."""
        kept = ~torch.isin(self.folds, torch.tensor(without, dtype=self.folds.dtype))
        first, every = self.views[0].shape[1], sum(view.shape[1] for view in self.views)
        for power, weight in self.spaces:
            used = every if weight else first
            gains = torch.where(torch.arange(used) < first, 1.0, weight)
            rows = self.rows[power][kept, :used] * gains
            for head in whitened_means(rows, self.labels[kept], self.classes, RIDGES):
                yield head._replace(weight=F.pad(gains[:, None] * head.weight, (0, 0, 0, every - used)))

    def _scorable(self, head: Linear, fold: int) -> Tensor:
        """The fold's images whose class the head has seen, beside another."""
        seen = head.bias.isfinite()
        return ((self.folds == fold) & seen[self.labels] & (seen.sum() > 1)).nonzero()[:, 0]

    def _logits(self, heads: list[Linear], at: int, images: Tensor) -> Tensor:
        return self.rows[self.choices[at].power][images] @ heads[at].weight + heads[at].bias

    def _losses(self, heads: list[Linear], fold: int) -> Tensor:
        """The fold's summed cross-entropy, [choices, scales]."""
        images = self._scorable(heads[0], fold)
        images = images[:: 1 + len(images) // max(200, MOST_LOGITS // self.classes)]
        losses = []
        for at in range(len(heads)):
            logits = self._logits(heads, at, images)
            margins = logits - logits.gather(1, self.labels[images, None])
            losses.append((SCALES[:, None, None] * margins).logsumexp(-1) @ self.shares[images])
        return torch.stack(losses)

    def _best(self, losses: Tensor) -> tuple[int, float]:
        """The choice and its scale. Priors decide where the images say little, as when none is misjudged."""
        if not losses.any():
            return 0, ONE_SHOT_SCALE
        above = (SCALES / USUAL_SCALE).log()
        losses = losses + torch.where(above > 0, 2, 1) * (2 * above.square()).log1p()
        evidence = (-losses).logsumexp(1)
        evidence[0] += DOUBT
        best = int(evidence.argmax())
        return best, CAUTION * float(((-losses[best]).softmax(0) @ SCALES.log()).exp())
