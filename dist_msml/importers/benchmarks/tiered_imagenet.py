"""tieredImageNet (Ren et al.). Its copies come already split, so the split is checked by its sizes."""

from collections import Counter

from dist_msml.importers.benchmarks.benchmark import Benchmark, Key, Placement, Protocol, as_given


def place(classes: list[Key]) -> Placement:
    """ImageNet has two different classes called "crane", and two called "maillot"."""
    counts = Counter(name for _, name in classes)
    return {
        key: (split, f"{name} ({split})" if name in ("crane", "maillot") and counts[name] > 1 else name)
        for key, (split, name) in as_given(classes).items()
    }


BENCHMARK = Benchmark(
    name="tiered-imagenet",
    terms="tieredImageNet is under ImageNet's terms: non-commercial research and education only.",
    sizes=(351, 97, 160),
    images=779_165,
    expects="in folders or files named train, val and test",
    place=place,
    protocol=Protocol(image_size=84),
)
