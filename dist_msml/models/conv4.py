"""The four-block convolutional network of the few-shot literature."""

from itertools import pairwise

from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.models.layers import ConvNorm, TaskDropout, TaskLinear


class Conv4(nn.Module):
    """Four times convolution, norm, ReLU and 2x2 max-pool; then, with `hidden`, a layer of so many units.

    `width` is one number of channels, or a list of four. Only the first `pools` blocks pool.
    """

    returns_map = False

    def __init__(
        self,
        channels: int,
        size: int,
        dropout: float,
        width: int | list[int] = 64,
        hidden: int | None = None,
        pools: int = 4,
    ) -> None:
        super().__init__()
        widths = list(width) if isinstance(width, list | tuple) else [width] * 4
        if len(widths) != 4 or not all(isinstance(number, int) and number > 0 for number in widths):
            raise UserError("conv4: model.options.width is a positive whole number or a list of four")
        if not (isinstance(pools, int) and 0 <= pools <= 4):
            raise UserError("conv4: model.options.pools is a whole number from 0 to 4")
        self.pools = pools
        self.blocks = nn.ModuleList(ConvNorm(*sides) for sides in pairwise([channels, *widths]))
        self.dropout = TaskDropout(dropout)
        self.hidden = TaskLinear(widths[-1] * (size >> pools) ** 2, hidden) if hidden else None

    def forward(self, x: Tensor) -> Tensor:
        for index, block in enumerate(self.blocks):
            assert isinstance(block, ConvNorm)
            # ReLU commutes with the maximum, and costs less after it.
            x = (block.pooled(x) if index < self.pools else block(x)).relu_()
        x = self.dropout(x if self.returns_map else x.flatten(1))
        return self.hidden(x).relu_() if self.hidden and not self.returns_map else x
