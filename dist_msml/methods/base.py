"""What the trainer, the evaluator and `predict` ask of a method. They know no method by name."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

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


class Losses(NamedTuple):
    """What meta-training lowers and logs."""

    by_stage: Tensor  # [stages, tasks]
    accuracy: Tensor  # [tasks], from 0 to 1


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
    #: Whether it could learn to count on even queries, and so meta-trains on uneven ones.
    trains_unevenly = False
    #: Parameters that may keep their first values, where a changed setting adds them to a finished run.
    usable_untrained: ClassVar[tuple[str, ...]] = ()
    #: Whether its features are the backbone's last map, flattened from `backbone.map_shape`.
    spatial = False
    #: Its keys that only meta-training reads. `evaluate` refuses them.
    training_keys: ClassVar[tuple[str, ...]] = ()
    #: Values to try when tuning on validation classes, by key under `method.`. They include the default, and
    #: `evaluate` accepts each on a finished run.
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {}
    #: Whether it has a `fit_base_classes` of its own.
    _fits = False
    #: The setting that holds its optimizers' learning rate.
    learning_rate_key = "train.lr"
    kernel_backend = "auto"
    settings: Any

    def __init_subclass__(cls) -> None:
        """A class that classifies in its own way inherits neither its parent's shortcut nor its promise."""
        own = vars(cls).keys()
        cls._fits |= "fit_base_classes" in own
        if "forward" in own and "losses" not in own:
            cls.losses = Method.losses  # type: ignore[method-assign]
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

    def losses(self, tasks: Tasks, answers: Tensor) -> Losses:
        """Only meta-training calls this, with the queries' labels [tasks, q]."""
        return query_losses(self(tasks, list(self.stages)), answers)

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
        kind: Callable[..., Optimizer] = torch.optim.Adam
        if train.optimizer == "sgd":
            kind = partial(torch.optim.SGD, momentum=0.9, nesterov=True)
        groups = [group for group in groups if group["params"]]
        plain = None
        if trained:
            plain = kind(groups, weight_decay=train.weight_decay, **fastest_update(trained[0].device))
        return plain, StiefelSGD(manifold, flat, train.head_lr, self.kernel_backend) if in_head else None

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

    def losses(self, tasks: Tasks, answers: Tensor) -> Losses:
        support, query = self.backbone.embed(tasks)
        with no_autocast(support.device):
            return self.feature_losses(support, tasks.labels, query, answers, tasks.ways, tasks.keys)

    def feature_losses(
        self, support: Tensor, labels: Tensor, query: Tensor, answers: Tensor, ways: int, keys: Tensor | None
    ) -> Losses:
        """`losses`, on features as the backbone gives them. keys [tasks, s + q] are for dropout."""
        return query_losses(self.from_features(support, labels, query, ways, list(self.stages)), answers)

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


def fastest_update(device: torch.device) -> dict[str, Any]:
    """Arguments for a PyTorch optimizer. Only a fused one can read its learning rate in a CUDA graph."""
    return {"fused": True} if device.type == "cuda" else {"foreach": True}


def query_losses(logits: Tensor, answers: Tensor) -> Losses:
    """The mean cross-entropy of logits [stages, tasks, q, ways], against answers [tasks, q]."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(logits.movedim(-1, 1), answers.expand(logits.shape[:-1]), reduction="none")
    return Losses(losses.mean(2), (logits[-1].argmax(-1) == answers).float().mean(1))


def one_hot(labels: Tensor, ways: int, dtype: torch.dtype) -> Tensor:
    """[...] -> [..., ways], without waiting for the device as `F.one_hot` may."""
    return (labels[..., None] == torch.arange(ways, device=labels.device)).to(dtype)


def class_means(support: Tensor, labels: Tensor, ways: int) -> Tensor:
    """support [tasks, s, d], labels [tasks, s] -> [tasks, d, ways]"""
    return support.mT @ F.normalize(one_hot(labels, ways, support.dtype), p=1, dim=-2)


def linear_head(logits: Adapted, support: Tensor) -> tuple[Tensor, Tensor]:
    """The weight [tasks, d, ways] and bias [tasks, 1, ways] of logits that are affine in the query.

    The bias is the logits of the zero vector, and the weights those of the unit vectors, less it.
    """
    d = support.shape[-1]
    found = logits(
        torch.eye(d + 1, d, dtype=support.dtype, device=support.device).expand(len(support), -1, -1)
    )
    return found[:, :d] - found[:, d:], found[:, d:]


def manifold_distance(weight: Tensor) -> float:
    """The mean Frobenius norm of W^T W - I, for weight [..., d, n]."""
    identity = torch.eye(weight.shape[-1], device=weight.device)
    return float(torch.linalg.matrix_norm(weight.mT @ weight - identity).mean())


def cosine_head(support: Tensor, labels: Tensor, ways: int) -> Adapted:
    """Gives each query's cosine to each class's mean of unit-length support features."""
    means = F.normalize(class_means(F.normalize(support, dim=-1), labels, ways), dim=-2)
    return lambda query: F.normalize(query, dim=-1) @ means


def cosine_to_means(support: Tensor, labels: Tensor, query: Tensor, ways: int) -> Tensor:
    return cosine_head(support, labels, ways)(query)
