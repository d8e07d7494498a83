"""Runs a method on a support set of any size and shape, as several tasks with equal shots.

A class with more images has a less noisy mean, and draws the predictions, however its loss is weighted.
So every task takes the same number from each class, the tasks together take all, and their logits are
averaged. With equal shots there is one task: the method as it was tested.
"""

import numpy as np
import torch
from torch import Tensor

from dist_msml.evaluation.probe import probe
from dist_msml.evaluation.runner import TaskRunner
from dist_msml.methods import Method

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


class BalancedTasks:
    """`support` holds the runner's inputs, class by class. A query's logits depend on no other query."""

    @torch.no_grad()
    def __init__(self, runner: TaskRunner, support: Tensor, counts: np.ndarray) -> None:
        self.runner, self.support, self.ways, method = runner, support, len(counts), runner.method
        self.last = [max(method.stages)]
        rows = balanced_tasks(counts, None if runner.on_features else most_images(method))
        self.rows = torch.from_numpy(rows).flatten(1).to(support.device)
        self.labels = torch.arange(self.ways, device=support.device).repeat_interleave(rows.shape[-1])
        #: How many queries to take at once. A call may need the support again, so this outnumbers its images.
        self.chunk = 4096 if runner.on_features else max(2 * len(self.labels), min(256, most_images(method)))
        one_each = support[self.rows[0, :: rows.shape[-1]]]
        pair = torch.stack([torch.cat([one_each, one_each[queries]]) for queries in ([0, 1, 0], [1, 0, 1])])
        coupling = probe(runner, pair, self.labels.unique(), self.ways, self.last, batched=True)
        self.together, self.batched = method.independent_queries and not any(coupling), not coupling.tasks
        self.groups = self.rows.split(self._tasks_at_once(self.chunk))
        # A method that adapts the backbone has a copy of it for each task.
        copies = 0 if runner.on_features else len(rows) * sum(p.nbytes for p in method.parameters())
        once = self.together and copies <= SUPPORT_BYTES
        self.adapted = [
            runner.adapt(support[rows], self.labels.expand(len(rows), -1), self.ways) if once else None
            for rows in self.groups
        ]

    @torch.no_grad()
    def logits(self, query: Tensor) -> Tensor:
        """query [q, ...], of the support's kind -> [q, ways]"""
        total = torch.zeros(len(query), self.ways, device=query.device)
        if self.together:
            for rows, adapted in zip(self.groups, self.adapted, strict=True):
                queries = query.expand(len(rows), *query.shape)
                total += (adapted(queries) if adapted else self._run(self.support[rows], queries)).sum(0)
        else:  # each query gets a task of its own
            for rows in self.rows:
                support, parts = self.support[rows], query[:, None].split(self._tasks_at_once(1))
                total += torch.cat(
                    [self._run(support.expand(len(p), *support.shape), p)[:, 0] for p in parts]
                )
        return total / len(self.rows)

    def _tasks_at_once(self, queries: int) -> int:
        return self.runner.tasks_at_once(len(self.labels), queries, self.ways) if self.batched else 1

    def _run(self, support: Tensor, query: Tensor) -> Tensor:
        """support [tasks, s, ...], query [tasks, q, ...] -> [tasks, q, ways]"""
        return self.runner(
            torch.cat([support, query], 1), self.labels.expand(len(support), -1), self.ways, self.last
        )[0]
