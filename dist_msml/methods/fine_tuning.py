"""Adam on each task's prototypes, with the gradient in closed form. Baseline++ and TIM differ in the loss."""

import math
from collections.abc import Callable

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from dist_msml.methods.heads import UnitSettings, closeness, lengths

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8  # Adam's usual ones

#: The classes' probabilities [tasks, ways, n] -> the loss's gradient in the logits, of the same shape.
LogitGradient = Callable[[Tensor], Tensor]


class FineTuningSettings(UnitSettings):
    steps: NonNegativeInt = 100
    """The steps of Adam."""
    lr: PositiveFloat = 1e-3
    """Its learning rate."""
    temperature: PositiveFloat = 10.0
    """Multiplies the scores, so a higher one makes the probabilities sharper."""


@torch.no_grad()
def fine_tuned(
    prototypes: Tensor, images: Tensor, gradient: LogitGradient, settings: FineTuningSettings, cosine: bool
) -> Tensor:
    """The logits are the temperature times the cosine, or times minus half the squared distance."""
    weight, temperature = prototypes.clone(), settings.temperature
    mean, square = torch.zeros_like(weight), torch.zeros_like(weight)
    images = images / lengths(images) if cosine else images
    for step in range(1, settings.steps + 1):
        # A prototype's gradient is a mixture of the images, less a multiple of the prototype itself.
        if cosine:
            length = lengths(weight)
            scores = weight @ images.mT / length
            pull = gradient((temperature * scores).softmax(1)) * (temperature / length)
            own = (pull * scores).sum(-1, keepdim=True) / length
        else:
            pull = gradient((temperature / 2 * closeness(weight, images)).softmax(1)) * temperature
            own = pull.sum(-1, keepdim=True)
        grad = (pull @ images).addcmul_(own, weight, value=-1)
        mean.lerp_(grad, 1 - BETA1)
        square.lerp_(grad.square_(), 1 - BETA2)
        unbias = math.sqrt(1 - BETA2**step)
        size = torch.sqrt(square, out=grad).add_(EPSILON * unbias)
        weight.addcdiv_(mean, size, value=-settings.lr * unbias / (1 - BETA1**step))
    return weight
