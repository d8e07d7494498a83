"""Measures a rank's memory while a ViT meta-trains, for each engine and number of ranks.

    python -m benchmarks.sharding [--ranks 1 2 4 8] [KEY=VALUE ...]

Each rank has one small task a step, so that the model's state is what shows. The figures are the largest of
any rank, in the second step. On a GPU they are its allocator's. On a CPU every tensor is counted as it is
made and freed, and the process's resident memory, libraries included, stands beside them.
"""

import argparse
import gc
import multiprocessing
import os
import socket
import weakref
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.harness import _high_water_mark, _peak_and_seconds, describe, sized
from benchmarks.workloads import stand_in_data
from dist_msml.core.world import World, join_world
from dist_msml.data.dataset import Dataset
from dist_msml.data.pool import Pool
from dist_msml.methods import build_method, resolve
from dist_msml.settings import Settings
from dist_msml.settings.recipes import load_settings
from dist_msml.training.engines import build_engine
from dist_msml.training.objectives.episodes import MetaTraining
from dist_msml.training.plan import checkpoint_activations

SMALL_TASKS = ["model.weights=random", "data.size=56", "train.queries=1", "train.steps=2"]
SMALL_TASKS += sized([], ["model.options.depth=2"])
ENGINES = {
    "ddp": [],
    "ddp, activation checkpointing": ["model.activation_checkpointing=true"],
    "ZeRO stage 3": ["engine=deepspeed", "deepspeed.zero_stage=3"],
}
#: On a CPU the host is the device, so offloading has nothing to show.
GPU_ENGINES = {"ZeRO stage 3, offload": [*ENGINES["ZeRO stage 3"], "deepspeed.offload=true"]}


class TensorBytes(TorchDispatchMode):
    """What `torch.cuda.memory_allocated` would say of the tensors that are made in this mode."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.held = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not (tensor.is_meta or func.is_view):
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._forget, id(storage))

    def _forget(self, key: int) -> None:
        self.held -= self.sizes.pop(key)


def measure(settings: Settings, dataset: Dataset, world: World) -> dict[str, float]:
    """Bytes: of the whole weights, held after a step, at the step's peak, and resident at that peak."""
    gc.collect()
    pool = Pool(dataset, ["train"], settings.data, settings.data.training_budget, world.device)
    with TensorBytes() as tensors:
        method = build_method(settings).to(world.device)
        weights = sum(parameter.nbytes for parameter in method.parameters())
        checkpoint_activations(method, settings, world)
        sections = settings.train, settings.train_episode, settings.data, settings.seed
        phase = MetaTraining(method, pool, *sections, world)
        engine = build_engine(phase.update, world, settings.engine, settings.deepspeed)
        batches = phase.batches(0)
        engine.step(next(batches))
        gc.collect()
        tensors.peak = 0
        _peak_and_seconds(lambda: engine.step(next(batches)), world.device)
    held, peak = tensors.held, tensors.peak
    if world.device.type == "cuda":
        held, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    resident = _high_water_mark()
    engine.close()
    return {"weights": weights, "held": held, "peak": peak, "resident": resident}


def _rank(overrides: list[str], ranks: int, port: int, rank: int) -> dict[str, float]:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    settings = resolve(
        load_settings("msml_dinov2", SMALL_TASKS, overrides, [f"train.tasks_per_step={ranks}"])
    )
    with join_world(settings) as world:
        return measure(settings, stand_in_data(), world)


def on_ranks(ranks: int, overrides: list[str]) -> dict[str, float]:
    """In fresh processes, so that one engine's memory is not counted for the next."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dist_msml.training.run", "torch._dynamo", "timm"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with ProcessPoolExecutor(ranks, context) as processes:
        found = list(processes.map(partial(_rank, overrides, ranks, port), range(ranks)))
    return {key: max(each[key] for each in found) for key in found[0]}


def main() -> None:
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[n for n in sized((1, 2, 4, 8), (2,)) if n <= (gpus or 8)]
    )
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    stand_in_data()  # written once, before the ranks read it
    print(describe("cuda" if gpus else "cpu"), end="\n\n")
    print("| engine | ranks | weights MB | held MB | peak MB | resident MB |\n|---|--:|--:|--:|--:|--:|")
    for name, choice in (ENGINES | GPU_ENGINES if gpus else ENGINES).items():
        # Under ddp a rank holds everything, however many there are.
        for ranks in options.ranks if "ZeRO" in name else options.ranks[:1]:
            cells = (f"{value / 1e6:,.0f}" for value in on_ranks(ranks, options.settings + choice).values())
            print(f"| {name} | {ranks} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
