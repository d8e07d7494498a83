"""What a network makes of one image: how many features, and how much memory."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dist_msml.core.errors import UserError


class Size(NamedTuple):
    features: int
    #: About what the image leaves in memory for the backward pass: twice the layers' outputs.
    activation_bytes: int


def blank_image(network: nn.Module, image_shape: tuple[int, ...]) -> Tensor:
    """A batch of one, on the network's device and of its type."""
    return next(network.parameters(), torch.empty(0)).new_zeros(1, *image_shape)


def layers_with_parameters(network: nn.Module) -> list[nn.Module]:
    return [layer for layer in network.modules() if list(layer.parameters(recurse=False))]


@torch.no_grad()
def measure(network: nn.Module, image_shape: tuple[int, ...], cure: str) -> Size:
    """`cure` is the advice if it cannot take such an image."""
    sizes: list[int] = []

    def note(_layer: nn.Module, _inputs: object, output: object) -> None:
        sizes.append(output.nbytes if isinstance(output, Tensor) else 0)

    hooks = [layer.register_forward_hook(note) for layer in layers_with_parameters(network)]
    try:
        shape = network(blank_image(network, image_shape)).shape
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"the backbone cannot take images of shape {image_shape}; {cure} ({error})") from None
    finally:
        for hook in hooks:
            hook.remove()
    return Size(shape[1], max(2 * sum(sizes), 1))
