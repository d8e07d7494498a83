"""What MSML and Meta-SGD share: the inner loop's settings, and the linear head that it adapts."""

import math
from itertools import pairwise
from typing import Literal, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.methods.base import Method, class_means
from dist_msml.models.backbone import Backbone
from dist_msml.models.transforms import TransformSettings
from dist_msml.settings import Settings
from msml_kernels import polar


class InnerLoopSettings(TransformSettings):
    feature_length: PositiveFloat | None = 10.0
    steps: PositiveInt = 100
    """The inner steps."""
    step_size: PositiveFloat = 0.1
    """The inner learning rate."""
    step_schedule: Literal["constant", "exponential", "cosine"] = "constant"
    """`exponential` lowers it by 0.99 a step, and `cosine` to 0.31 of the first."""
    learn_step_size: bool = False
    """Meta-learns one for each step (`msml`) or each element (`metasgd`)."""
    stages: list[PositiveInt] | None = None
    """The inner steps that have a query loss. By default the last."""
    stage_weights: list[NonNegativeFloat] | None = None
    """The weights of those losses. By default equal."""
    multi_stage: bool = True
    """False keeps the last stage alone."""
    prior_weight: PositiveFloat | Literal["learned", "1-alpha"] = 1.0
    """Multiplies the weights at each inner step: a number, `learned`, or for `metasgd` `1-alpha`."""
    geometry: Literal["stiefel", "euclidean"] = "stiefel"
    """`stiefel` projects the head's gradient onto the manifold of orthonormal columns."""
    retract: bool = False
    """Also returns the head to that manifold after every inner step."""
    second_order: bool = True
    """Differentiates through the inner gradients."""
    head_start: Literal["class_means", "learned"] = "class_means"
    """Starts each task's head from its class means, or from meta-learned weights."""
    backend: Literal["auto", "reference", "torch", "triton"] = "auto"
    """Which kernels run the head. One that is named runs, or the command stops."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        stages = self.stages or [self.steps]
        if any(a >= b for a, b in pairwise(stages)) or stages[-1] != self.steps:
            raise ValueError(f"method.stages {stages} must ascend and end at method.steps ({self.steps})")
        weights = self.stage_weights
        if weights is not None and (len(weights) != len(stages) or not any(weights)):
            raise ValueError(f"method.stage_weights {weights} needs one weight for each stage of {stages}")
        return self

    def weighted_stages(self) -> dict[int, float]:
        """The inner steps that have a query loss, each with its weight in the meta-loss."""
        if not (self.multi_stage and self.stages):
            return {self.steps: 1.0}
        equal = [1 / len(self.stages)] * len(self.stages)
        return dict(zip(self.stages, self.stage_weights or equal, strict=True))

    def step_factors(self) -> list[float]:
        """Each inner step's size over the first one's: the paper's `exponential`, its code's `cosine`."""
        if self.step_schedule == "exponential":
            return [0.99**t for t in range(self.steps)]
        if self.step_schedule == "cosine":
            return [math.cos(0.4 * math.pi * t / self.steps) for t in range(self.steps)]
        return [1.0] * self.steps


class InnerLoopMethod(Method):
    settings: InnerLoopSettings

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        super().__init__(backbone, settings)
        method = self.settings
        self.stages, self.kernel_backend = method.weighted_stages(), method.backend
        self.prior_weight = nn.Parameter(torch.ones(())) if method.prior_weight == "learned" else None
        if method.head_start == "learned":
            ways = self.fixed_ways = settings.episode.ways
            if ways > backbone.features:
                raise UserError(
                    f"a learned head of {ways} ways needs as many features, not {backbone.features}"
                )
            self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(backbone.features, ways)).contiguous())
            self.bias = nn.Parameter(torch.zeros(ways))

    def head_parameters(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        if not self.fixed_ways:
            return [], []
        if self.settings.geometry == "stiefel":
            return [self.weight], [self.bias]
        return [], [self.weight, self.bias]

    def cures_for_divergence(self) -> list[str]:
        method = self.settings
        cures = {
            "method.learn_step_size=false with a lower method.step_size": method.learn_step_size,
            "a lower method.step_size": not method.learn_step_size,
            "method.feature_length=10": not (method.feature_length or method.feature_limit),
            "method.retract=true": method.geometry == "stiefel" and not method.retract,
        }
        return [cure for cure, applies in cures.items() if applies]

    def _start(self, support: Tensor, labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
        """The learned head where it fits; for any other number of ways, the class means made orthonormal."""
        if ways == self.fixed_ways:
            return self.weight, self.bias
        return polar(class_means(support, labels, ways)), support.new_zeros(ways)
