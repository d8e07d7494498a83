"""The benchmarks that `prepare` knows by name. A new one is a file here, and its line in BENCHMARKS."""

__lazy_modules__ = [
    "dist_msml.importers.benchmarks.benchmark",
    "dist_msml.importers.found",
    "dist_msml.importers.tree",
]

from importlib import import_module

from dist_msml.importers.benchmarks.benchmark import Benchmark, Key
from dist_msml.importers.found import Found
from dist_msml.importers.tree import Files

BENCHMARKS = (
    "omniglot",
    "mini-imagenet",
    "cifar-fs",
    "fc100",
    "cub",
    "tiered-imagenet",
)


def by_name(name: str) -> Benchmark:
    return import_module(f"{__name__}.{name.replace('-', '_')}").BENCHMARK


def read_own_layout(images: Files) -> Found | None:
    readers = (benchmark.read for benchmark in map(by_name, BENCHMARKS) if benchmark.read)
    return next(filter(None, (read(images) for read in readers)), None)


def recognise(classes: list[Key]) -> str | None:
    """The benchmark that has just these classes in these splits. Mere numbers could be any data set's."""
    if all(name.rpartition("/")[2].isdigit() for _, name in classes):
        return None
    return next((name for name in BENCHMARKS if by_name(name).fits(classes)), None)
