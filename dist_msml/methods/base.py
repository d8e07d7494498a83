"""What the trainer asks of a method: a batch of tasks in, query logits out."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_msml.data.tasks import Tasks
from dist_msml.models.backbone import Backbone
from dist_msml.settings import Settings
from msml_kernels.backends import no_autocast


class Method(nn.Module):
    """A few-shot learner. It keeps no state of a task, and knows nothing of ranks or engines.

    Adam trains every parameter that requires a gradient, apart from those of `head_parameters`.
    """

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__()
        self.backbone, self.settings = backbone, settings.method
        #: The inner steps that have a query loss, with their weights. The last one gives the prediction.
        self.stages: dict[int, float] = {1: 1.0}
        #: The only number of ways that the learned parameters fit, if they fit only one.
        self.fixed_ways: int | None = None

    def forward(self, tasks: Tasks, stages: Sequence[int]) -> Tensor:
        """Query logits [len(stages), tasks, q, ways], after each of these ascending numbers of steps."""
        raise NotImplementedError

    def head_parameters(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """What takes plain descent at `train.head_lr`: matrices on the Stiefel manifold, and the others."""
        return [], []

    def images_held(self, support: int, query: int) -> int:
        """How many images' activations one task keeps for the backward pass."""
        return support + query

    def describe(self, device: torch.device, ways: int, support: int) -> str:
        """A few words for the log on how such tasks are computed."""
        return type(self).__name__

    def diagnostics(self, tasks: Tasks) -> dict[str, float]:
        """Figures to log, measured on a sample task."""
        return {}


class FeatureMethod(Method):
    """A method that leaves the backbone as it is within a task, so that features can be computed once."""

    def forward(self, tasks: Tasks, stages: Sequence[int]) -> Tensor:
        support, query = self.backbone.embed(tasks)
        with no_autocast(support.device):
            return self.classify(support, tasks.labels, query, tasks.ways, stages)

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        """support [tasks, s, d], labels [tasks, s], query [tasks, q, d] -> [len(stages), tasks, q, ways]"""
        raise NotImplementedError


def class_means(support: Tensor, labels: Tensor, ways: int) -> Tensor:
    """support [tasks, s, d], labels [tasks, s] -> [tasks, d, ways]"""
    members = (labels[..., None] == torch.arange(ways, device=labels.device)).to(support.dtype)
    return support.mT @ F.normalize(members, p=1, dim=-2)


def manifold_distance(weight: Tensor) -> float:
    """The mean Frobenius norm of W^T W - I, for weight [..., d, n]."""
    identity = torch.eye(weight.shape[-1], device=weight.device)
    return float(torch.linalg.matrix_norm(weight.mT @ weight - identity).mean())
