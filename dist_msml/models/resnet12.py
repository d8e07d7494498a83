"""The ResNet-12 of the few-shot literature (TADAM, widened by MetaOptNet), with DropBlock."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.models.layers import ConvNorm, TaskDropout

SLOPE = 0.1  # of the leaky ReLU
#: The published names of each ConvNorm's convolution and batch norm.
PUBLISHED = {
    "first": ("conv1", "bn1"),
    "second": ("conv2", "bn2"),
    "third": ("conv3", "bn3"),
    "shortcut": ("downsample.0", "downsample.1"),
}


class TaskDropBlock(TaskDropout):
    """Drops squares of each channel (Ghiasi et al., 2018). An image's mask depends on its key alone.

    TaskDropout's mask picks the squares' corners. Each image is rescaled by the share of it that is kept.
    """

    def __init__(self, rate: float, block: int, size: int) -> None:
        self.block = min(block, size)
        super().__init__(rate * size**2 / (self.block * (size - self.block + 1)) ** 2)

    def forward(self, x: Tensor) -> Tensor:
        if self.scope.current.keys is None or not self.rate:
            return x
        margin = min(self.block, *x.shape[2:]) - 1  # Pretraining may use smaller images.
        corners = x.new_ones(*x.shape[:2], x.shape[2] - margin, x.shape[3] - margin)
        dropped = (super().forward(corners) == 0).to(x.dtype)
        keep = 1 - F.max_pool2d(F.pad(dropped, [margin] * 4), margin + 1, 1)
        return x * (keep / keep.mean((1, 2, 3), keepdim=True).clamp(min=1e-3))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, dropout: TaskDropout) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs)
        self.second = ConvNorm(outputs, outputs)
        self.third = ConvNorm(outputs, outputs)
        self.shortcut = ConvNorm(inputs, outputs, kernel=1)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        inner = F.leaky_relu_(self.second(F.leaky_relu_(self.first(x), SLOPE)), SLOPE)
        pooled = F.max_pool2d(self.third(inner).add_(self.shortcut(x)), 2)
        return self.dropout(
            F.leaky_relu_(pooled, SLOPE)
        )  # It commutes with the maximum, and costs less here.


class ResNet12(nn.Module):
    """Four blocks of 1, 2.5, 5 and 10 times `width` channels, or of the four widths listed.

    `dropout` is plain after the first two blocks, and drops squares of side `dropblock` after the last two.
    """

    returns_map = False

    def __init__(
        self, channels: int, size: int, dropout: float, width: int | list[int] = 64, dropblock: int = 5
    ) -> None:
        super().__init__()
        widths = [width, width * 5 // 2, width * 5, width * 10] if isinstance(width, int) else width
        numbers = [*widths, dropblock] if isinstance(widths, list | tuple) else []
        if len(numbers) != 5 or not all(isinstance(number, int) and number > 0 for number in numbers):
            raise UserError(
                "resnet12: model.options.width is a positive whole number or a list of four, "
                "and model.options.dropblock is a positive whole number"
            )
        if size < 16:
            raise UserError(f"resnet12 halves an image four times: data.size is 16 or more, not {size}")
        drops = [TaskDropout(dropout), TaskDropout(dropout)]
        drops += [TaskDropBlock(dropout, dropblock, size // shrunk) for shrunk in (8, 16)]
        steps = zip(pairwise([channels, *widths]), drops, strict=True)
        self.blocks = nn.Sequential(*(Block(inputs, outputs, drop) for (inputs, outputs), drop in steps))

    def forward(self, images: Tensor) -> Tensor:
        x: Tensor = self.blocks(images)
        return x if self.returns_map else x.mean((2, 3))

    def published_names(self) -> list[dict[str, str]]:
        """Ours as RFS and FEAT spell them, and as Meta-Baseline does. Their convolutions have no bias."""
        spellings = []
        for block in ("layer{}.0", "layer{}"):
            names = {}
            for index in range(4):
                theirs = block.format(index + 1)
                for layer, (conv, norm) in PUBLISHED.items():
                    names[f"blocks.{index}.{layer}.weight"] = f"{theirs}.{conv}.weight"
                    for field in ("weight", "bias", "running_mean", "running_var"):
                        names[f"blocks.{index}.{layer}.norm.{field}"] = f"{theirs}.{norm}.{field}"
            spellings.append(names)
        return spellings
