"""Published 5-way accuracies, to stand beside the rows of a comparison. docs/compare.md has their sources."""

from typing import NamedTuple

from dist_msml.data.dataset import Dataset
from dist_msml.importers.benchmarks import by_name, recognise
from dist_msml.settings import EpisodeSettings, MethodSettings


class Published(NamedTuple):
    accuracy: float
    backbone: str


#: By benchmark and `episode.query_dirichlet`, then by method: the backbone, and percent at 1 and at 5 shots.
ACCURACIES: dict[tuple[str, float | None], dict[str, tuple[str, float, float]]] = {
    ("mini-imagenet", None): {
        "matching": ("Conv4", 43.56, 55.31),
        "maml": ("Conv4", 48.70, 63.11),
        "protonet": ("Conv4", 49.42, 68.20),
        "relation": ("Conv4", 50.44, 65.32),
        "reptile": ("Conv4", 49.97, 65.99),
        "metasgd": ("Conv4", 50.47, 64.03),
        "mtl": ("ResNet-12", 61.20, 75.50),
        "msml": ("WRN-22-10", 62.42, 77.32),
        "logistic": ("ResNet-12", 62.0, 79.6),
        "simpleshot": ("ResNet-18", 62.85, 80.02),
        "baseline++": ("ResNet-10", 53.97, 75.90),
        "feat": ("ResNet-12", 66.78, 82.05),
        "bd-cspn": ("ResNet-12", 69.8, 82.2),
        "tim": ("ResNet-12", 74.3, 84.2),
        "pt-map": ("ResNet-12", 76.1, 84.2),
    },
    ("mini-imagenet", 2.0): {
        "simpleshot": ("ResNet-18", 63.0, 80.1),
        "bd-cspn": ("ResNet-18", 67.0, 80.2),
        "laplacianshot": ("ResNet-18", 65.4, 81.6),
        "tim": ("ResNet-18", 67.3, 79.8),
        "alpha-tim": ("ResNet-18", 67.4, 82.5),
        "pt-map": ("ResNet-18", 60.1, 67.1),
    },
    ("cifar-fs", None): {
        "maml": ("Conv4", 58.9, 71.5),
        "protonet": ("Conv4", 55.5, 72.0),
        "relation": ("Conv4", 55.0, 69.3),
        "r2d2": ("wide Conv4", 65.3, 79.4),
        "logistic": ("ResNet-12", 71.5, 86.0),
    },
}


def benchmark_of(dataset: Dataset) -> str | None:
    """By its classes and splits. A name alone proves nothing, and neither do numbered classes alone."""
    classes: list[tuple[str | None, str]] = [
        (split, entry.name) for split in dataset.splits for entry in dataset.stored_classes(split)
    ]
    if any(dataset.name == name for name, _ in ACCURACIES) and by_name(dataset.name).fits(classes):
        return dataset.name
    return recognise(classes)


def published(benchmark: str | None, method: MethodSettings, shape: EpisodeSettings) -> Published | None:
    name = method.name
    if name == "metasgd" and not getattr(method, "learn_step_size", False):
        name = "maml"
    if getattr(method, "use_queries", False):  # the paper's is inductive
        return None
    found = ACCURACIES.get((benchmark or "", shape.query_dirichlet), {}).get(name)
    if not found or (shape.ways, shape.queries) != (5, 15) or shape.shots not in (1, 5):
        return None
    return Published(found[1] if shape.shots == 1 else found[2], found[0])
