"""What must hold before a run starts, so that nothing fails an hour in and no test class leaks."""

from collections.abc import Sequence

from dist_msml.core.errors import UserError
from dist_msml.data.dataset import Dataset
from dist_msml.data.identity import seen_classes
from dist_msml.runs.checkpoint import Provenance
from dist_msml.settings import EpisodeSettings


def check_episodes(dataset: Dataset, splits: Sequence[str], shape: EpisodeSettings) -> None:
    """These splits together must be able to fill an episode, from any of their classes."""
    classes = [entry for split in splits for entry in dataset.classes(split)]
    where = f"the {'+'.join(splits)} split of {dataset.name}"
    if len(classes) < shape.ways:
        raise UserError(
            f"{where} has {len(classes)} classes, and a task needs {shape.ways}: lower episode.ways"
        )
    needed = shape.shots + shape.queries
    small = sorted((entry for entry in classes if entry.count < needed), key=lambda entry: entry.count)
    if small:
        named = ", ".join(f"{entry.name!r} has {entry.count}" for entry in small[:5])
        more = f", and {len(small) - 5} more classes have too few" if len(small) > 5 else ""
        room = small[0].count - shape.shots
        cure = f"Set episode.queries={room}" if room > 0 else "Lower episode.shots and episode.queries"
        raise UserError(
            f"a task needs {needed} images of a class ({shape.shots} shots + {shape.queries} queries), "
            f"but in {where} {named}{more}. {cure}, or add images."
        )


def check_unseen(dataset: Dataset, split: str, provenance: Provenance) -> None:
    if seen := seen_classes(dataset, split, provenance.classes):
        raise UserError(
            f"these weights were trained on {len(seen)} of the {split} classes of {dataset.name} "
            f"({', '.join(seen[:3])}), so a score on that split would not be a few-shot result"
        )
