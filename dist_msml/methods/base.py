"""What the trainer, the evaluator and `predict` ask of a method. They know no method by name."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from dist_msml.data.tasks import Tasks
from dist_msml.methods.keys import FeatureOptionSettings, OptionSettings
from dist_msml.methods.stiefel_sgd import StiefelSGD
from dist_msml.models.backbone import Backbone
from dist_msml.models.transforms import FeatureTransforms
from dist_msml.settings import MethodSettings, Settings, TrainSettings
from msml_kernels.backends import no_autocast

#: A method that has met the support sets of some tasks: queries [tasks, q, ...] -> logits [tasks, q, ways].
Adapted = Callable[[Tensor], Tensor]


class Method(nn.Module):
    """A few-shot learner. It keeps no state of a task, and knows nothing of ranks or engines."""

    #: The type of `self.settings`. Its fields are the keys under `method.`.
    settings_type: ClassVar[type[MethodSettings]] = OptionSettings
    #: Whether it uses a task's queries together. A probe tests a claim that it does not.
    transductive = False
    #: A promise that queries never affect each other, which lets `predict` take many in one task.
    independent_queries = False
    #: False where there is nothing to learn from tasks: `train` then pretrains and tests.
    meta_trains = True
    #: Parameters that may keep their first values, where a changed setting adds them to a finished run.
    usable_untrained: ClassVar[tuple[str, ...]] = ()
    #: Values to try when tuning on validation classes, by key under `method.`. They include the default, and
    #: `evaluate` accepts each on a finished run.
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {}
    #: Whether it has a `fit_base_classes` of its own.
    _fits = False
    kernel_backend = "auto"
    settings: Any

    def __init_subclass__(cls) -> None:
        """A class that classifies in its own way inherits neither its parent's shortcut nor its promise."""
        own = vars(cls).keys()
        cls._fits |= "fit_base_classes" in own
        if own & {"forward", "classify"}:
            if "adapt_to_support" not in own:
                cls.adapt_to_support = Method.adapt_to_support  # type: ignore[method-assign]
            if "independent_queries" not in own:
                cls.independent_queries = False

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__()
        self.backbone, self.settings = backbone, settings.method
        self.feature_transforms = FeatureTransforms(backbone.features, settings.method)
        #: The inner steps that have a query loss, with their weights. The last one gives the prediction.
        self.stages: dict[int, float] = {1: 1.0}
        #: The only number of ways that the learned parameters fit, if they fit only one.
        self.fixed_ways: int | None = None

    def forward(self, tasks: Tasks, stages: Sequence[int]) -> Tensor:
        """Query logits [len(stages), tasks, q, ways], after each of these ascending numbers of steps."""
        raise NotImplementedError

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted | None:
        """Do now all that needs no query. None says that the method cannot, and is run whole each time.

        Support and queries are images, or for a FeatureMethod transformed features.
        """
        return None

    def keep_queries_apart(self) -> None:
        """`predict` calls this. A transductive method that has an inductive form switches to it."""

    @property
    def fits_base_classes(self) -> bool:
        return self._fits or bool(self.feature_transforms.fit_keys())

    def fit_base_classes(self, features: Tensor, counts: list[int]) -> None:
        """Called before meta-training with transformed features [sum(counts), d], class by class."""

    def fit_depends_on(self, keys: Collection[str]) -> bool:
        """Whether what was fitted on the base classes is stale once these settings have changed."""
        prefixes = (
            ["method."] if self._fits else [f"method.{key}" for key in self.feature_transforms.fit_keys()]
        )
        return any(key.startswith(tuple(prefixes)) for key in keys)

    def build_optimizers(self, train: TrainSettings) -> tuple[Optimizer | None, Optimizer | None]:
        """One that works element by element, and one that needs whole matrices: see `engines.Update`."""
        manifold, flat = self.head_parameters()
        in_head, in_backbone = {*manifold, *flat}, set(self.backbone.parameters())
        trained = [p for p in self.parameters() if p.requires_grad and p not in in_head]
        groups = [
            {"params": [p for p in trained if p in in_backbone], "lr": train.lr},
            {"params": [p for p in trained if p not in in_backbone], "lr": train.method_lr or train.lr},
        ]
        speed: dict[str, Any] = {"fused": True} if any(p.is_cuda for p in trained) else {"foreach": True}
        adam = torch.optim.Adam([group for group in groups if group["params"]], **speed) if trained else None
        return adam, StiefelSGD(manifold, flat, train.head_lr, self.kernel_backend) if in_head else None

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
        """Metrics to log, measured on a sample task."""
        return {}

    def cures_for_divergence(self) -> list[str]:
        """Settings to try when the logits are not finite."""
        return []


class FeatureMethod(Method):
    """A method that leaves the backbone as it is within a task, so that features can be computed once."""

    settings_type: ClassVar[type[MethodSettings]] = FeatureOptionSettings

    def forward(self, tasks: Tasks, stages: Sequence[int]) -> Tensor:
        support, query = self.backbone.embed(tasks)
        return self.from_features(support, tasks.labels, query, tasks.ways, stages)

    def from_features(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        """`classify`, on features as the backbone gives them."""
        with no_autocast(support.device):
            return self.classify(
                self.feature_transforms(support), labels, self.feature_transforms(query), ways, stages
            )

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
