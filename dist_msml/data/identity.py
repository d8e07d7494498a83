"""Recognising a class that some weights were trained on."""

from collections.abc import Iterable

from dist_msml.data.dataset import Dataset


def class_identities(dataset: Dataset, splits: Iterable[str]) -> list[str]:
    """What weights record of the classes that they are trained on."""
    return [entry.hash for split in splits for entry in dataset.classes(split)]


def seen_classes(dataset: Dataset, split: str, identities: Iterable[str]) -> list[str]:
    """The names of the classes of `split` that are among these recorded ones."""
    seen = set(identities)
    return [entry.name for entry in dataset.classes(split) if entry.hash in seen]
