"""MSML: a linear head adapted on the Stiefel manifold, with query losses at several stages.

ANIL is this method with Euclidean geometry and one stage. It is inductive unless `model.norm` is `batch`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.data.tasks import Tasks
from dist_msml.methods.base import FeatureMethod, manifold_distance
from dist_msml.methods.linear_head import LinearHeadMethod
from dist_msml.methods.schedule import step_factors
from dist_msml.models.backbone import Backbone
from dist_msml.models.whitening import Whitening
from dist_msml.settings import Settings
from msml_kernels import adapt_head, head_backend


class MSML(LinearHeadMethod, FeatureMethod):
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        method = self.settings
        if method.prior_weight == "1-alpha":
            raise UserError(
                "method.prior_weight=1-alpha needs method.name=metasgd; msml takes a number or learned"
            )
        # Positive quantities are learned as logarithms.
        sizes = torch.tensor(step_factors(method)) * method.step_size
        self.log_step_sizes = nn.Parameter(sizes.log(), requires_grad=method.learn_step_size)
        if method.whiten and not backbone.task_independent:
            raise UserError("method.whiten=true needs model.norm=frozen")
        self.whitening = Whitening(backbone.features) if method.whiten else None

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        return self._adapt(self._scale(support), labels, self._scale(query), ways, stages)

    def describe(self, device: torch.device, ways: int, support: int) -> str:
        method = self.settings
        try:
            backend = head_backend(
                device, ways=ways, support=support, retract=method.retract, backend=method.backend
            )
        except ValueError as error:
            raise UserError(f"method.backend={method.backend}: {error}") from None
        return f"MSML ({method.geometry}, {method.steps} inner steps), kernel backend: {backend}"

    def diagnostics(self, tasks: Tasks) -> dict[str, float]:
        support = self._scale(self.backbone.embed_part(tasks, slice(tasks.support_size)))
        # The logits of the unit vectors, less those of the zero vector, are the adapted weights.
        d = support.shape[-1]
        probe = torch.eye(d + 1, d, device=support.device).expand(len(tasks), -1, -1)
        logits = self._adapt(support, tasks.labels, probe, tasks.ways, [self.settings.steps])[0]
        figures = {
            "manifold_distance": manifold_distance(self._start(support, tasks.labels, tasks.ways)[0]),
            "adapted_manifold_distance": manifold_distance(logits[:, :d] - logits[:, d:]),
            "feature_length": float(support.norm(dim=-1).mean()),
        }
        if self.log_power is not None:
            figures["feature_power"] = float(self.log_power.exp())
        return figures if self.prior_weight is None else figures | {"prior_weight": float(self.prior_weight)}

    def _scale(self, features: Tensor) -> Tensor:
        return super()._scale(self.whitening(features) if self.whitening else features)

    def _adapt(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        method = self.settings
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
        )
