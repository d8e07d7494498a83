"""The trainer's own phases on stand-in images, for benchmarks to step. Time does not depend on content."""

import itertools
from collections.abc import Callable

import numpy as np
from torch import Tensor

from dist_msml.core.files import cache_dir
from dist_msml.core.world import World, single_process
from dist_msml.data.dataset import Dataset, open_dataset
from dist_msml.data.pool import Pool
from dist_msml.data.writer import write_arrays
from dist_msml.evaluation.memory import training_budget
from dist_msml.methods import build_method
from dist_msml.models import preprocessing
from dist_msml.settings.recipes import load_settings, replace
from dist_msml.training.compiling import compile_backbone
from dist_msml.training.engines.base import DataParallel
from dist_msml.training.loop import Phase
from dist_msml.training.meta_training import MetaTraining
from dist_msml.training.pretraining import Pretraining


def stand_in_data(classes: int = 20, images: int = 25) -> Dataset:
    """Blocks of random colour at 84 pixels: a train split of 20 small classes, and a test split as asked."""
    folder = cache_dir() / "benchmarks" / f"{classes}x{images}"
    if not (folder / "manifest.json").exists():
        random = np.random.default_rng(0)

        def pictures(count: int) -> np.ndarray:
            return random.integers(256, size=(count, 7, 7, 3), dtype=np.uint8).repeat(12, 1).repeat(12, 2)

        splits = {
            "train": {f"train{index}": pictures(25) for index in range(20)},
            "test": {f"test{index}": pictures(images) for index in range(classes)},
        }
        write_arrays(folder, splits)
    return open_dataset(str(folder))


class Workload:
    def __init__(self, recipe: str, *overrides: str, world: World | None = None) -> None:
        settings = load_settings(recipe, overrides)
        self.settings = replace(settings, preprocessing(settings))
        self.world = world or single_process(self.settings)
        self.method = build_method(self.settings).to(self.world.device)
        compile_backbone(self.method, self.settings)
        budget = training_budget(self.settings)
        self.pool = Pool(stand_in_data(), ["train"], self.settings.data, budget, self.world.device)

    def meta_training(self) -> MetaTraining:
        return MetaTraining(self.method, self.pool, self.settings, self.world)

    def pretraining(self) -> Pretraining:
        return Pretraining(self.method.backbone, self.pool, self.settings, self.world)

    def stepper(self, phase: Phase) -> Callable[[], Tensor]:
        """Takes the next step, from drawing its images to updating the weights, and returns its loss."""
        engine = DataParallel(phase.update, self.world)
        batches = itertools.chain.from_iterable(map(phase.batches, itertools.repeat(0)))
        return lambda: engine.step(next(batches))[0]
