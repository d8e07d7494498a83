"""Which of a backbone's parameters are trained, and by what."""

from typing import Literal

from torch import nn

from dist_msml.models.layers import ConvNorm


def choose_trainable(backbone: nn.Module, choice: Literal["none", "subset", "all"]) -> None:
    """The paper's subset is the biases, the norm parameters and the 1x1 convolutions."""
    for parameter in backbone.parameters():
        in_subset = parameter.dim() <= 1 or parameter.shape[2:] == (1, 1)
        parameter.requires_grad_(choice == "all" or (choice == "subset" and in_subset))


def normalised_filters(backbone: nn.Module) -> list[nn.Parameter]:
    """The filters that are known to be followed by a batch norm, which cancels their scale."""
    return [layer.weight for layer in backbone.modules() if isinstance(layer, ConvNorm)]
