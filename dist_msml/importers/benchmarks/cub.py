"""CUB-200-2011 (Wah et al.), under the split of Chen et al."""

import re

from dist_msml.importers.benchmarks.benchmark import Benchmark, Key, Placement, Protocol


def place(classes: list[Key]) -> Placement:
    """By the number that starts a class's name. Folders count from 001, and bare labels may count from 0."""
    matches = {key: re.search(r"(?:^|/)((\d{1,3})(?:\.[^/]+)?)$", key[1]) for key in classes}
    numbered = {key: (int(match[2]), match[1]) for key, match in matches.items() if match}
    first = min([1, *(number for number, _ in numbered.values())])
    return {
        key: (("train", "val", "train", "test")[(number - first) % 4], name)
        for key, (number, name) in numbered.items()
        if number - first < 200
    }


BENCHMARK = Benchmark(
    name="cub",
    terms="CUB-200-2011 is by Catherine Wah and others, for non-commercial research and education only.",
    sizes=(100, 50, 50),
    images=11_788,
    expects="numbered like 001.Black_footed_Albatross",
    place=place,
    protocol=Protocol(image_size=84),
)
