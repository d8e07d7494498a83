"""A step's share of the rate at which the machine multiplies large matrices."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from benchmarks.harness import Row, Work, seconds, sized
from dist_msml.core.hardware import has_bf16


def precisions(device: torch.device) -> list[str]:
    if not has_bf16(device):
        return ["fp32"]
    return ["bf16"] if device.type == "cuda" else ["bf16", "fp32"]


def _convolution_backward(grad: Any, _x: Any, weight: Any, *rest: Any, **_: Any) -> int:
    """Each gradient takes the forward pass's products. PyTorch's own formula overlooks groups."""
    return int(conv_flop_count(grad, weight, grad) * sum(rest[-1][:2]))


FORMULAS = {torch.ops.aten.convolution_backward: _convolution_backward}


def arithmetic(work: Work) -> float:
    """The floating-point operations of its matrix products and direct convolutions."""
    with FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
        work()
    return counter.get_total_flops()


@functools.cache
def peak_rate(device: torch.device, precision: str) -> float:
    side = sized(8192 if device.type == "cuda" else 2048, 64)
    matrix = torch.randn(side, side, device=device).to(
        torch.bfloat16 if precision == "bf16" else torch.float32
    )
    return 2 * side**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(8))


def with_share_of_peak(
    rows: Iterable[Row], flop: float, device: torch.device, precision: str
) -> Iterator[Row]:
    """`flop` is the plain step's, so a step that saves arithmetic can pass 100%."""
    peak = peak_rate(device, precision)
    for row in rows:
        work = f"{row.work} (peak {peak / 1e9:,.0f} GFLOP/s)"
        yield dataclasses.replace(row, work=work, share_of_peak=1e3 * flop / row.median_ms / peak)
