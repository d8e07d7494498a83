"""Trains a method on Omniglot's files with another library, and prints its seconds and accuracy as it goes.

    python -m benchmarks.accuracy_rivals METHOD FOLDER SECONDS_BETWEEN_TESTS EPISODES DEVICE

Data loading, tasks and optimizers are those of the library's own example. The classes are ours, since
learn2learn's example trains on its test classes. The clock stands while a model is scored.
"""

import importlib
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler
from torchvision import transforms

from dist_msml.importers.benchmarks.omniglot import split_of

WAYS, SIZE = 5, 28
#: Takes a training step each time that it is advanced, and yields what scores so many test episodes.
Training = Iterator[Callable[[int], float]]


class Drawings(Dataset[tuple[Tensor, int]]):
    """Reads a file for each image that is asked for, as torchvision's Omniglot does."""

    def __init__(self, folder: Path, split: str, rotations: int) -> None:
        characters = sorted(folder.glob("*/*/character*"))
        own = [path for path in characters if split_of(*path.parts[-2:]) == split]
        classes = enumerate(itertools.product(own, range(rotations)))
        self.items = [(file, turns, label) for label, (path, turns) in classes for file in path.glob("*.png")]
        self.transform = transforms.Compose(
            [transforms.Resize(SIZE, transforms.InterpolationMode.LANCZOS), transforms.ToTensor()]
        )

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        file, turns, label = self.items[index]
        return (1 - self.transform(Image.open(file).convert("L"))).rot90(turns, (1, 2)), label

    def get_labels(self) -> list[int]:
        return [label for _, _, label in self.items]


def learn2learn(method: str, folder: Path, device: str) -> Training:
    """As its maml_omniglot.py, but with its convolutional network, and without validating at every step."""
    l2l = importlib.import_module("learn2learn")

    def tasks(split: str) -> Any:
        data, steps = l2l.data.MetaDataset(Drawings(folder, split, 1)), l2l.data.transforms
        making = [
            steps.FusedNWaysKShots(data, WAYS, 2),
            *(step(data) for step in (steps.LoadData, steps.RemapLabels, steps.ConsecutiveLabels)),
            l2l.vision.transforms.RandomClassRotation(data, [0.0, 90.0, 180.0, 270.0]),
        ]
        return l2l.data.Taskset(data, making)

    def adapted(task: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        images, labels, learner = task[0].to(device), task[1].to(device), model.clone()
        learner.adapt(F.cross_entropy(learner(images[::2]), labels[::2]))
        return learner(images[1::2]), labels[1::2]

    def score(episodes: int) -> float:
        if not test:
            test.extend(source.sample() for source in [tasks("test")] * episodes)
        return sum(share_right(*adapted(task)) for task in test) / episodes

    wrapper = l2l.algorithms.MAML if method == "maml" else l2l.algorithms.MetaSGD
    model = wrapper(l2l.vision.models.OmniglotCNN(WAYS), lr=0.5).to(device)
    train, test = tasks("train"), list[Any]()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    while True:
        optimizer.zero_grad()
        for _ in range(32):
            (F.cross_entropy(*adapted(train.sample())) / 32).backward()
        optimizer.step()
        yield score


def easyfsl(_method: str, folder: Path, device: str) -> Training:
    """As its episodic_training.ipynb, but with the Conv4 and the Adam of the paper, and with rotations."""
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.samplers import TaskSampler

    def tasks(split: str, shots: int, queries: int, count: int) -> DataLoader[Any]:
        with mock.patch.object(Sampler, "__init__", return_value=None):  # it passes what torch has dropped
            sampler = TaskSampler(data := Drawings(folder, split, 4), WAYS, shots, queries, count)
        return DataLoader(data, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)

    def classified(task: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        support, labels, query, answers = (part.to(device) for part in task[:4])
        model.process_support_set(support, labels)
        return model(query), answers

    @torch.no_grad()
    def score(episodes: int) -> float:
        if not test:
            test.extend(tasks("test", 1, 1, episodes))
        model.eval()
        return sum(share_right(*classified(task)) for task in test) / episodes

    blocks = (
        nn.Sequential(nn.Conv2d(inputs, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2))
        for inputs in (1, 64, 64, 64)
    )
    model, test = PrototypicalNetworks(nn.Sequential(*blocks, nn.Flatten())).to(device), list[Any]()
    optimizer = torch.optim.Adam(model.parameters(), 0.001)
    for task in tasks("train", 1, 10, sys.maxsize):
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(*classified(task)).backward()
        optimizer.step()
        yield score


def share_right(logits: Tensor, answers: Tensor) -> float:
    return float((logits.argmax(1) == answers).float().mean())


RIVALS = {"maml": learn2learn, "metasgd": learn2learn, "protonet": easyfsl}


def main(method: str, folder: str, every: str, episodes: str, device: str) -> None:
    random.seed(0)
    torch.manual_seed(0)
    start, tested = psutil.Process().create_time(), 0.0
    for score in RIVALS[method](method, Path(folder), device):
        if (spent := time.time() - start) > tested + float(every):
            print(spent, 100 * score(int(episodes)), flush=True)
            start, tested = time.time() - spent, spent


if __name__ == "__main__":
    main(*sys.argv[1:])
