"""The wide residual network of the MSML paper, at any depth and width."""

from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.models.layers import ConvNorm, TaskDropout


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, stride=stride)
        self.dropout = TaskDropout(dropout)
        self.second = ConvNorm(outputs, outputs)
        self.shortcut = ConvNorm(inputs, outputs, kernel=1, stride=stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.dropout(self.first(x).relu_())).add_(self.shortcut(x)).relu_()


class WideResNet(nn.Module):
    """Three groups of (depth - 4) / 6 blocks, with 16, 32 and 64 times `width` channels.

    With `features`, a last 1x1 convolution widens each position to so many channels before they are averaged.
    """

    returns_map = False

    def __init__(
        self, depth: int, width: int, channels: int, dropout: float, features: int | None = None
    ) -> None:
        super().__init__()
        if depth < 10 or (depth - 4) % 6 or width < 1:
            raise UserError(
                f"wrn-{depth}-{width}: the depth is one of 10, 16, 22, 28, ..., the width 1 or more"
            )
        if features is not None and not (isinstance(features, int) and features > 0):
            raise UserError(f"wrn-{depth}-{width}: the number of features is a positive whole number")
        self.stem = ConvNorm(channels, 16)
        blocks, inputs = [], 16
        for outputs in (16 * width, 32 * width, 64 * width):
            for index in range((depth - 4) // 6):
                blocks.append(Block(inputs, outputs, 1 if index else 2, dropout))
                inputs = outputs
        self.blocks = nn.Sequential(*blocks)
        self.widening = ConvNorm(inputs, features, kernel=1) if features else None

    def forward(self, images: Tensor) -> Tensor:
        x: Tensor = self.blocks(self.stem(images).relu_())
        x = self.widening(x).relu_() if self.widening else x
        return x if self.returns_map else x.mean((2, 3))
