"""MTL: scales and shifts a pretrained backbone's frozen filters, under a head that descends. Inductive.

Sun et al., "Meta-Transfer Learning for Few-Shot Learning", 2019, without its hard-task sampling.
"""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adam import adam

from dist_msml.methods.base import Adapted, FeatureMethod, linear_head
from dist_msml.methods.head_start import HeadStart
from dist_msml.models.backbone import Backbone
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings import Settings, TrainSettings
from msml_kernels import adapt_head

ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class MTLSettings(TransformSettings):
    steps: PositiveInt = 50
    """The head's inner steps."""
    step_size: PositiveFloat = 0.01
    """Their learning rate."""


class MTL(FeatureMethod):
    settings_type = MTLSettings
    independent_queries = True
    search_space = {"step_size": (0.001, 0.003, 0.01, 0.03, 0.1), "steps": (20, 50, 100)}  # noqa: RUF012

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        self.stages, self.fixed_ways = {self.settings.steps: 1.0}, settings.episode.ways
        self.head = HeadStart(backbone.features, settings.episode.ways)

    def classify(
        self, support: Tensor, labels: Tensor, query: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        sizes = support.new_full((stages[-1],), self.settings.step_size)
        weight, bias = self.head(ways)
        return adapt_head(
            support, labels, query, weight, bias, sizes, stages=list(stages), geometry="euclidean"
        )

    def adapt_to_support(self, support: Tensor, labels: Tensor, ways: int) -> Adapted:
        steps = [self.settings.steps]
        weight, bias = linear_head(
            lambda query: MTL.classify(self, support, labels, query, ways, steps)[0], support
        )
        return lambda query: torch.baddbmm(bias, query, weight)

    def build_optimizers(self, train: TrainSettings) -> tuple[Optimizer | None, Optimizer | None]:
        """Biases and norm layers are the shifts, and train as usual. Filters are only scaled."""
        filters = [p for p in self.backbone.parameters() if p.dim() > 1 and train.backbone != "none"]
        for weight in filters:
            weight.requires_grad_(False)
        usual, _ = super().build_optimizers(train)
        for weight in filters:
            weight.requires_grad_()
        return usual, Scaling(filters, train.lr) if filters else None

    def cures_for_divergence(self) -> list[str]:
        return ["a lower method.step_size"]


class Scaling(Optimizer):
    """Adam on a scale for each kernel of a filter, or each row of a matrix, whose first values are frozen.

    The backbone holds the product, so it stays an ordinary one, which any method can use.
    """

    def __init__(self, weights: list[nn.Parameter], lr: float) -> None:
        super().__init__(weights, {"lr": lr, "capturable": weights[0].is_cuda})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights, gradients = group["params"], []
        for weight in weights:
            if not (state := self.state[weight]):
                # A checkpoint keeps state in its parameter's shape, so a scale is repeated over its kernel.
                state.update(frozen=weight.clone(), scale=torch.ones_like(weight), step=weight.new_zeros(()))
                state.update(mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
            kernel = list(range(min(2, weight.dim() - 1), weight.dim()))
            gradient = (weight.grad * state["frozen"]).sum(kernel, keepdim=True)
            gradients.append(torch.empty_like(weight).copy_(gradient))
        scales, means, squares, steps = (
            [self.state[weight][key] for weight in weights] for key in ("scale", "mean", "square", "step")
        )
        options = {"lr": group["lr"], "capturable": group["capturable"], **ADAM}
        adam(scales, gradients, means, squares, [], steps, foreach=True, **options)
        for weight, scale in zip(weights, scales, strict=True):
            torch.mul(self.state[weight]["frozen"], scale, out=weight)
