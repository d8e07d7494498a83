"""The outer update of a learned head."""

from collections.abc import Sequence

import torch
from torch import nn

from msml_kernels import polar, stiefel_project


class StiefelSGD(torch.optim.Optimizer):
    """W <- polar(W - lr (G - W G^T W)) for `manifold`, and plain descent for `flat`. It keeps no state."""

    def __init__(
        self, manifold: Sequence[nn.Parameter], flat: Sequence[nn.Parameter], lr: float, backend: str = "auto"
    ) -> None:
        groups = [{"params": list(manifold), "manifold": True}, {"params": list(flat), "manifold": False}]
        super().__init__(groups, {"lr": lr})
        self.backend = backend

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if group["manifold"]:
                    direction = stiefel_project(weight, weight.grad, backend=self.backend)
                    weight.copy_(polar(weight - group["lr"] * direction))
                else:
                    weight.sub_(group["lr"] * weight.grad)
