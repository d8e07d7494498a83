"""The numbers by which MSML's inner loop weighs a task's queries. docs/kernels.md has their equations."""

import torch
from torch import Tensor, nn

from msml_kernels import QUERY_TERMS

#: Where each starts, and its unit. Without a unit it is positive, and is learned as a logarithm.
#: These were meta-learned as one set for all steps, so the loop also works without meta-training.
STARTS: dict[str, tuple[float, float | None]] = {
    "pull": (0.15, None),
    "mass": (3.5, None),
    "heat": (4.4, None),
    "vote": (0.5, 1.0),
    "keep": (-0.45, 1.0),
    "tight": (-1.8, 10.0),
    "even": (-0.7, 1.0),
    "sharpness": (14.0, None),
    "hubness": (0.45, 1.0),
}


class QueryTerms(nn.Module):
    """Each step has its own, and meta-training learns how far they depart from `STARTS`."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.by_step = nn.Parameter(torch.zeros(steps, len(QUERY_TERMS)))
        self.neighbours = nn.Parameter(torch.zeros(2))

    def forward(self) -> tuple[Tensor, Tensor]:
        """`adapt_head`'s query_terms and neighbour_terms."""
        return _values(self.by_step, QUERY_TERMS), _values(self.neighbours, ("sharpness", "hubness"))


def _values(departures: Tensor, names: tuple[str, ...]) -> Tensor:
    columns = zip(departures.unbind(-1), map(STARTS.__getitem__, names), strict=True)
    return torch.stack([start + unit * x if unit else start * x.exp() for x, (start, unit) in columns], -1)
