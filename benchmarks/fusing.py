"""Counts the launches and bytes of a compiled backbone on the `meta` device, from Inductor's own schedule.

Without a GPU, that is its schedule for a CPU, which fuses the same kinds of operation.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.timeline import Timeline


def kernel_bytes(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> list[int]:
    """What each kernel reads and writes."""
    graph = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node in graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cpu"))
    with _disable_current_modes(), FakeTensorMode(shape_env=ShapeEnv()) as mode:
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in inputs]
        FakeTensorProp(graph, mode).propagate(*inputs)
        lowered = GraphLowering(graph, inputs, mode.shape_env, layout_opt=False)
        with V.set_fake_mode(mode), V.set_graph_handler(lowered), DebugContext():
            lowered.run(*inputs)
            lowered._update_scheduler()
            nodes = [node for node in lowered.scheduler.nodes if not isinstance(node, NopKernelSchedulerNode)]
            return [size for node in nodes if (size := node.get_read_write_buffers_sizes())]


def counting_backend(timeline: Timeline) -> Callable[..., Any]:
    """For `torch.compile`. A graph runs operation by operation, and counts as its fused kernels."""

    def inner(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
        sizes = kernel_bytes(graph, inputs)

        def run(arguments: list[Tensor]) -> Any:
            counts = timeline.launches + len(sizes), timeline.bytes + sum(sizes)
            result = graph(*arguments)
            timeline.launches, timeline.bytes = counts
            return result

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    partition = partial(min_cut_rematerialization_partition, compiler="inductor")
    return aot_autograd(fw_compiler=inner, decompositions=select_decomp_table(), partition_fn=partition)
