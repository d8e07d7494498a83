"""Runs a method on a support set of any size and shape, as several tasks with equal shots.

A class with more images has a less noisy mean, and draws the predictions, however its loss is weighted.
So every task takes the same number from each class, the tasks together take all, and their logits are
averaged. With equal shots there is one task: the method as it was tested.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dist_msml.data.tasks import Tasks
from dist_msml.methods import METHODS, FeatureMethod, Method
from msml_kernels.backends import no_autocast

#: The most activations that one task's support images may hold. It is fixed, since it shapes the tasks.
SUPPORT_BYTES = 4 << 30


def balanced_tasks(counts: np.ndarray, most: int | None = None) -> np.ndarray:
    """[tasks, ways, shots] rows of a support set that runs class by class; a task has `most` rows at most."""
    shots = int(counts.min() if most is None else min(counts.min(), max(1, most // len(counts))))
    tasks = -(-int(counts.max()) // shots)
    turns = np.arange(tasks * shots).reshape(tasks, 1, shots)
    return (np.cumsum(counts) - counts)[:, None] + turns % counts[:, None]


def most_images(method: Method) -> int:
    return max(1, SUPPORT_BYTES // method.backbone.activation_bytes)


def queries_independent(method: Method) -> bool:
    """Whether the method promises that a query's logits do not depend on the other queries of its task."""
    return type(method) in METHODS.values() or getattr(method, "independent_queries", False)


class BalancedTasks:
    """`support` is features [s, d] for a FeatureMethod, pixels [s, resize, resize, channels] otherwise."""

    def __init__(
        self,
        method: Method,
        support: Tensor,
        counts: np.ndarray,
        transform: Callable[[Tensor], Tensor],
        work_bytes: int,
    ) -> None:
        self.method, self.support, self.transform, self.work_bytes = method, support, transform, work_bytes
        self.on_features, self.ways = isinstance(method, FeatureMethod), len(counts)
        rows = balanced_tasks(counts, None if self.on_features else most_images(method))
        self.rows = torch.from_numpy(rows).flatten(1).to(support.device)
        self.labels = torch.arange(self.ways, device=support.device).repeat_interleave(rows.shape[-1])
        #: How many queries to take at once. Each call adapts anew, so this outnumbers the support images.
        self.chunk = 4096 if self.on_features else max(2 * len(self.labels), min(256, most_images(method)))

    def logits(self, query: Tensor) -> Tensor:
        """query [q, ...], of the support's kind -> [q, ways]"""
        total = torch.zeros(len(query), self.ways, device=query.device)
        if queries_independent(self.method):
            for rows in self.rows.split(self._tasks_at_once(len(query))):
                total += self._run(self.support[rows], query.expand(len(rows), *query.shape)).sum(0)
        else:  # each query gets a task of its own
            for rows in self.rows:
                support = self.support[rows]
                parts = query[:, None].split(self._tasks_at_once(1))
                total += torch.cat(
                    [self._run(support.expand(len(p), *support.shape), p)[:, 0] for p in parts]
                )
        return total / len(self.rows)

    def _tasks_at_once(self, queries: int) -> int:
        backbone, s = self.method.backbone, len(self.labels)
        if self.on_features:
            each = 4 * (s + queries) * (3 * backbone.features + 3 * self.ways + s)
        else:
            each = self.method.images_held(s, queries) * backbone.activation_bytes
        return max(1, self.work_bytes // each)

    def _run(self, support: Tensor, query: Tensor) -> Tensor:
        """support [tasks, s, ...], query [tasks, q, ...] -> [tasks, q, ways]"""
        method, labels, last = self.method, self.labels.expand(len(support), -1), [max(self.method.stages)]
        if isinstance(method, FeatureMethod):
            with no_autocast(support.device):  # copies: a method may work in place
                return method.classify(support.contiguous(), labels, query.clone(), self.ways, last)[0]
        images = self.transform(torch.cat([support, query], dim=1))
        return method(Tasks(images, labels, self.ways), last)[0].float()
