"""A pretraining loss over a batch, with its own parameters."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from dist_msml.settings import PretrainSettings


class Batch(NamedTuple):
    """This rank's augmented images, with their classes and features."""

    images: Tensor
    labels: Tensor
    features: Tensor
    #: Runs the backbone on another view of the same images.
    embed: Callable[[Tensor], Tensor]


class Objective(nn.Module):
    #: The names of the counts that `forward` returns after the loss. They are logged in percent.
    metrics: ClassVar[tuple[str, ...]] = ()

    def __init__(self, features: int, classes: int, settings: PretrainSettings) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, batch: Batch) -> Tensor:
        """The loss and then `metrics`, each summed over the images."""
        raise NotImplementedError
