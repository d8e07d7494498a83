"""What must hold before a run starts, so that nothing fails an hour in and no test class leaks."""

from collections.abc import Sequence
from typing import NamedTuple

from dist_msml.core.errors import UserError, some
from dist_msml.data.dataset import Dataset, open_dataset
from dist_msml.data.episode_file import EpisodeFile
from dist_msml.data.episodes import Episodes
from dist_msml.data.identity import seen_classes
from dist_msml.runs.checkpoint import Provenance
from dist_msml.settings import EpisodeSettings, EvalSettings


class Need(NamedTuple):
    """Episodes of this shape will be drawn from these splits together."""

    splits: Sequence[str]
    shape: EpisodeSettings
    #: The settings that the shape comes from.
    ways_key: str = "episode.ways"
    queries_key: str = "episode.queries"


def open_data(path: str | None) -> Dataset:
    if not path:
        raise UserError("set data.path to a folder that `dist-msml prepare` made")
    return open_dataset(path)


def check_episodes(dataset: Dataset, needs: Sequence[Need]) -> None:
    """Any classes of a split must be able to fill an episode. The advice serves all the needs at once."""
    pools = [
        sorted((c for s in need.splits for c in dataset.classes(s)), key=lambda c: c.count) for need in needs
    ]
    asked = needs[0].shape.shots
    shots = min(asked, *(classes[0].count - 1 for classes in pools))
    faults, cures = [], {"episode.shots": shots} if shots < asked else {}
    for need, classes in zip(needs, pools, strict=True):
        shape, where = need.shape, f"the {'+'.join(need.splits)} split of {dataset.name}"
        images = asked + shape.queries
        if len(classes) < shape.ways:
            faults.append(f"{where} has {len(classes)} classes, and a task needs {shape.ways}")
        if small := [f"{c.name!r} has {c.count}" for c in classes if c.count < images]:
            faults.append(
                f"a task needs {images} images of a class ({asked} shots + {shape.queries} queries), "
                f"but in {where} {some(small)}"
            )
        # Where no class has an image to spare, "uneven" queries would all be even.
        tight = bool(shape.query_dirichlet) and classes[-1].count <= images
        if tight and not small:
            faults.append(f"no class in {where} has more than {images} images, so queries cannot be uneven")
        limits = (
            (need.ways_key, shape.ways, len(classes)),
            (need.queries_key, shape.queries, max(1, classes[0].count - shots - tight)),
        )
        cures |= {key: min(most, cures.get(key, most)) for key, wanted, most in limits if most < wanted}
    if faults:
        possible = shots > 0 and min(map(len, pools)) > 1
        advice = f"Set {' '.join(f'{key}={value}' for key, value in sorted(cures.items()))} or add images."
        raise UserError(
            ";\n".join(faults)
            + ".\n"
            + (
                advice
                if possible
                else "No task is that small: a split needs 2 classes, and a class 2 images."
            )
        )


def checked_episodes(
    dataset: Dataset, which: EvalSettings, shape: EpisodeSettings, file: EpisodeFile | None
) -> Episodes | None:
    """Those of the file, if there is one. Otherwise any episode of this shape must be possible."""
    if file:
        return file.episodes_of(dataset, which, shape)
    check_episodes(dataset, [Need([which.split], shape)])
    return None


def check_unseen(dataset: Dataset, split: str, provenance: Provenance) -> None:
    if seen := seen_classes(dataset, split, provenance.classes):
        raise UserError(
            f"these weights were trained on {len(seen)} of the {split} classes of {dataset.name} "
            f"({', '.join(seen[:3])}), so a score on that split would not be a few-shot result"
        )
