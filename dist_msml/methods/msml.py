"""MSML: a linear head adapted on the Stiefel manifold, with query losses at several stages.

ANIL is this method with Euclidean geometry and one stage. It is inductive, unless `method.use_queries`
is set or `model.norm` is `batch`.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.data.tasks import Tasks
from dist_msml.methods.base import Adapted, FeatureMethod, linear_head, manifold_distance
from dist_msml.methods.inner_loop import InnerLoopMethod, InnerLoopSettings
from dist_msml.methods.query_terms import QueryTerms
from dist_msml.models.backbone import Backbone
from dist_msml.settings import Settings
from msml_kernels import adapt_head, head_backend


class MSMLSettings(InnerLoopSettings):
    use_queries: bool = False
    """The inner loop also learns from the unlabelled queries, which is transductive."""

    @model_validator(mode="after")
    def _plain_steps(self) -> Self:
        if self.use_queries and (self.retract or not self.second_order):
            raise ValueError("method.use_queries needs method.retract=false method.second_order=true")
        return self


class MSML(InnerLoopMethod, FeatureMethod):
    settings_type = MSMLSettings
    settings: MSMLSettings
    independent_queries = True
    usable_untrained = ("query_terms.by_step", "query_terms.neighbours")
    # A run may have learned its step sizes, and its stages fix the number of steps.
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {"prior_weight": (0.9, 0.97, 1.0)}

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        method = self.settings
        if method.prior_weight == "1-alpha":
            raise UserError(
                "method.prior_weight=1-alpha needs method.name=metasgd; msml takes a number or learned"
            )
        # Positive quantities are learned as logarithms.
        sizes = torch.tensor(method.step_factors()) * method.step_size
        self.log_step_sizes = nn.Parameter(sizes.log(), requires_grad=method.learn_step_size)
        self.query_terms = QueryTerms(method.steps) if method.use_queries else None
        if method.use_queries:
            self.transductive, self.independent_queries, self.trains_unevenly = True, False, True
        self.most_queries = max(settings.episode.queries, settings.train_episode.queries)

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        method = self.settings
        by_step, neighbours = self.query_terms() if self.query_terms else (None, None)
        return adapt_head(
            support,
            labels,
            query,
            *self._start(support, labels, ways),
            self.log_step_sizes.exp(),
            stages=list(stages),
            prior_weight=float(method.prior_weight) if self.prior_weight is None else self.prior_weight,
            geometry=method.geometry,
            retract=method.retract,
            second_order=method.second_order,
            backend=method.backend,
            query_terms=by_step,
            neighbour_terms=neighbours,
        )

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted | None:
        if self.query_terms:
            return None
        weight, bias = self._adapted_head(support, labels, ways)
        return lambda query: torch.baddbmm(bias, query, weight)

    def describe(self, device: torch.device, ways: int, support: int) -> str:
        method = self.settings
        queries = ways * self.most_queries if method.use_queries else None
        try:
            backend = head_backend(
                device,
                ways=ways,
                support=support,
                retract=method.retract,
                backend=method.backend,
                queries=queries,
            )
        except ValueError as error:
            raise UserError(f"method.backend={method.backend}: {error}") from None
        uses = " that use the queries" * method.use_queries
        return f"MSML ({method.geometry}, {method.steps} inner steps{uses}), kernel backend: {backend}"

    def diagnostics(self, tasks: Tasks) -> dict[str, float]:
        support = self.feature_transforms(self.backbone.embed_part(tasks, slice(tasks.support_size)))
        metrics = {
            "manifold_distance": manifold_distance(self._start(support, tasks.labels, tasks.ways)[0]),
            "feature_length": float(support.norm(dim=-1).mean()),
        }
        if not self.query_terms:
            adapted = self._adapted_head(support, tasks.labels, tasks.ways)[0]
            metrics["adapted_manifold_distance"] = manifold_distance(adapted)
        if self.settings.feature_power:
            metrics["feature_power"] = float(
                self.feature_transforms.get_parameter("feature_power.log_power").exp()
            )
        return metrics if self.prior_weight is None else metrics | {"prior_weight": float(self.prior_weight)}

    def _adapted_head(self, support: Tensor, labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
        steps = [self.settings.steps]
        return linear_head(lambda query: MSML.classify(self, support, labels, query, ways, steps)[0], support)
