"""The four-block convolutional network of the few-shot literature."""

from torch import Tensor, nn

from dist_msml.models.layers import ConvNorm, TaskDropout, TaskLinear


class Conv4(nn.Module):
    """Four times convolution, norm, ReLU and 2x2 max-pool; then, with `hidden`, a layer of so many units."""

    def __init__(
        self, channels: int, size: int, dropout: float, width: int = 64, hidden: int | None = None
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ConvNorm(inputs, width) for inputs in (channels, width, width, width))
        self.dropout = TaskDropout(dropout)
        self.hidden = TaskLinear(width * (size // 16) ** 2, hidden) if hidden else None

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            assert isinstance(block, ConvNorm)
            x = block.pooled(x).relu_()  # ReLU commutes with the maximum, and costs less after it
        x = self.dropout(x.flatten(1))
        return self.hidden(x).relu_() if self.hidden else x
