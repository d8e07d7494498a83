"""The backbone learns to tell all the base classes apart."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_msml.settings import PretrainSettings
from dist_msml.training.objectives.base import Batch, Objective

SHARPNESS = 10.0


class CosineLayer(nn.Linear):
    """Scores a class by angle alone, as a few-shot head does."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return SHARPNESS * F.linear(F.normalize(features), F.normalize(self.weight))


class Classes(Objective):
    metrics = ("accuracy",)

    def __init__(self, features: int, classes: int, settings: PretrainSettings) -> None:
        super().__init__(features, classes, settings)
        last, hidden = CosineLayer if settings.classifier == "cosine" else nn.Linear, settings.hidden
        self.classifier = (
            nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), last(hidden, classes))
            if hidden
            else last(features, classes)
        )

    def forward(self, batch: Batch) -> Tensor:
        logits, labels = self.classifier(batch.features).float(), batch.labels
        loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=self.settings.label_smoothing)
        return torch.stack([loss, (logits.argmax(1) == labels).sum()])
