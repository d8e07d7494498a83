"""The trainer's own phases on stand-in images, for benchmarks to step. Time does not depend on content."""

import itertools
from collections.abc import Callable

import numpy as np
from torch import Tensor

from benchmarks.harness import sized
from dist_msml.core.files import cache_dir
from dist_msml.core.world import World, single_process
from dist_msml.data.dataset import Dataset, open_dataset
from dist_msml.data.pool import Pool
from dist_msml.data.writer import write_arrays
from dist_msml.methods import build_method, resolve
from dist_msml.settings.recipes import load_settings
from dist_msml.training.compiling import engine_for
from dist_msml.training.objectives.episodes import MetaTraining
from dist_msml.training.objectives.pretraining import Pretraining
from dist_msml.training.phase import Phase

#: For an MSML recipe in a rehearsal.
SHRUNK: tuple[str, ...] = sized(
    (),
    ("model.backbone=wrn-10-1", "data.size=16", "data.resize=16", "method.steps=3", "method.stages=[1,2,3]"),
)


def stand_in_data(classes: int = 20, images: int = 25) -> Dataset:
    """Blocks of random colour at 84 pixels: a train split of 40 small classes, and a test split as asked."""
    folder = cache_dir() / "benchmarks" / f"40+{classes}x{images}"
    if not (folder / "manifest.json").exists():
        random = np.random.default_rng(0)

        def pictures(count: int) -> np.ndarray:
            return random.integers(256, size=(count, 7, 7, 3), dtype=np.uint8).repeat(12, 1).repeat(12, 2)

        splits = {
            "train": {f"train{index}": pictures(25) for index in range(40)},
            "test": {f"test{index}": pictures(images) for index in range(classes)},
        }
        write_arrays(folder, splits)
    return open_dataset(str(folder))


class Workload:
    def __init__(self, recipe: str, *overrides: str, world: World | None = None) -> None:
        self.settings = settings = resolve(load_settings(recipe, overrides))
        self.world = world or single_process(self.settings)
        self.method = build_method(self.settings).to(self.world.device)
        self.method.backbone.definition = None  # so that no features come from the cache on disk
        budget = settings.data.training_budget
        self.pool = Pool(stand_in_data(), ["train"], self.settings.data, budget, self.world.device)

    def meta_training(self) -> MetaTraining:
        own = self.settings
        return MetaTraining(
            self.method, self.pool, own.train, own.train_episode, own.data, own.seed, self.world
        )

    def pretraining(self) -> Pretraining:
        own = self.settings
        if own.pretrain.batch > len(self.pool):
            images = stand_in_data(20, -(-own.pretrain.batch // 20))
            self.pool = Pool(images, ["test"], own.data, own.data.training_budget, self.world.device)
        return Pretraining(self.method.backbone, self.pool, own.pretrain, own.data, own.seed, self.world)

    def stepper(self, phase: Phase) -> Callable[[], Tensor]:
        """Takes the next step, from drawing its images to updating the weights, and returns its loss."""
        engine = engine_for(phase, self.settings, self.world)
        batches = itertools.chain.from_iterable(map(phase.batches, itertools.repeat(0)))
        return lambda: engine.step(next(batches))[0]
