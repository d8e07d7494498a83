"""Runs a module on a stand-in for CUDA: python .ci/fake_gpu.py FOLDER MODULE [ARGUMENT ...]

FOLDER holds the stand-in, fake.py. This adds what the benchmarks call and it lacks. Triton is interpreted,
nothing is compiled, and a graph's replay runs its Python again.
"""

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

os.environ["FAKE_TRITON"] = "1"
sys.path[:1] = [os.getcwd(), sys.argv[1]]
importlib.import_module("fake").install()

import torch  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from dist_msml.training.engines import cuda_graph  # noqa: E402


def record(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    def replay() -> None:
        for old, new in zip(tree_leaves(result), tree_leaves(work()), strict=True):
            old.detach().copy_(new.detach())

    result = work()
    return replay, result


cuda_graph.record = record
torch.compile = lambda function, **_: function
torch.cuda.memory_allocated = torch.cuda.reset_peak_memory_stats = lambda device=None: 0
sys.argv = sys.argv[2:]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
