"""Setting a backbone's running statistics."""

import torch
from torch import Tensor

from dist_msml.models.backbone import Backbone
from dist_msml.models.layers import ConvNorm, Pass, TaskNorm


@torch.no_grad()
def freeze_statistics(backbone: Backbone, images: Tensor) -> None:
    """From now on, normalise every image as the `support` mode would with these support images."""

    def unbiased_to_biased(layer: TaskNorm, _inputs: object, output: Tensor) -> None:
        layer.running_var *= 1 - output.shape[1] / output.numel()

    norms = [layer for layer in backbone.modules() if isinstance(layer, TaskNorm)]
    hooks = [layer.register_forward_hook(unbiased_to_biased) for layer in norms]
    fold_biases(backbone)
    backbone(images, Pass("batch", momentum=1.0))
    for hook in hooks:
        hook.remove()
    backbone.norm = "frozen"


@torch.no_grad()
def fold_biases(backbone: Backbone) -> None:
    """Move each ConvNorm's bias into its running mean. Do so before a pass that measures that mean."""
    for layer in backbone.modules():
        if isinstance(layer, ConvNorm):
            layer.norm.running_mean -= layer.bias
            layer.bias.zero_()
