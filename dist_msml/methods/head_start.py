"""Where a linear head starts, for methods that learn it and then descend from it."""

import torch
from torch import Tensor, nn


class HeadStart(nn.Module):
    def __init__(self, features: int, ways: int) -> None:
        super().__init__()
        bound = features**-0.5
        self.weight = nn.Parameter(torch.empty(features, ways).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(ways))

    def forward(self, ways: int) -> tuple[Tensor, Tensor]:
        """weight [d, ways] and bias [ways]. For another number of ways than was learned, they are zero."""
        if ways == len(self.bias):
            return self.weight, self.bias
        return self.weight.new_zeros(len(self.weight), ways), self.bias.new_zeros(ways)
