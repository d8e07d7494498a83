"""From the names that a user gives to files on disk, and a name for the data set."""

from pathlib import Path

from dist_msml.core.errors import UserError
from dist_msml.data.inventory import StoredClass
from dist_msml.importers.benchmarks import BENCHMARKS, by_name, recognise
from dist_msml.importers.tree import clean_name


def names_benchmark(source: str, out: Path) -> bool:
    """Whether `source` is a benchmark's name, and not the user's own file or folder of that name."""
    path = Path(source)
    if source not in BENCHMARKS or not path.exists():
        return source in BENCHMARKS
    # `prepare omniglot --out omniglot/x` must mean the same the second time, when that folder exists.
    only_output = path.is_dir() and all(out.resolve().is_relative_to(e.resolve()) for e in path.iterdir())
    return only_output or path.resolve() == out.resolve()


def locate(source: str, out: Path, notes: list[str]) -> list[Path]:
    if names_benchmark(source, out):
        notes.append(by_name(source).terms)
        return by_name(source).download()
    path = Path(source).expanduser()
    if not path.exists():
        names = ", ".join(name for name in BENCHMARKS if by_name(name).files)
        raise UserError(
            f"{source} does not exist. Give files or folders, or a benchmark to download: {names}."
        )
    if path.resolve() == out.resolve():
        raise UserError(f"{source} is both a source and --out. Choose another --out.")
    return [path]


def dataset_name(source: Path, classes: list[StoredClass]) -> str:
    if benchmark := recognise([(c.split, c.name) for c in classes]):
        return benchmark
    return clean_name(source.resolve().name if source.is_dir() else source.name.partition(".")[0])
