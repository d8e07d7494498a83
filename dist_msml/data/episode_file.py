"""Episodes in a JSON file, so that another code base can score the same ones. See docs/compare.md."""

import hashlib
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from dist_msml.core.errors import UserError
from dist_msml.core.files import write_text
from dist_msml.core.streams import Stream, uniforms
from dist_msml.data.dataset import Dataset
from dist_msml.data.episodes import Draw, Episodes
from dist_msml.settings import EpisodeSettings, EvalSettings


class Image(BaseModel, validate_by_name=True):
    class_name: str = Field(validation_alias="class", serialization_alias="class")
    #: Of the file's bytes.
    sha256: str
    #: The shard, and the file's name inside that tar archive.
    file: str | None = None
    #: In degrees, anticlockwise. Each rotation of a class is a class of its own.
    rotation: Literal[0, 90, 180, 270] = 0


class Episode(BaseModel):
    """Places in the list of images. The labels number the classes as they first appear in the support."""

    support: list[NonNegativeInt]
    query: list[NonNegativeInt]


class EpisodeFile(BaseModel):
    format_version: Literal[1]
    data: str | None = None
    split: Literal["val", "test"]
    shape: EpisodeSettings
    images: list[Image]
    episodes: Annotated[list[Episode], Field(min_length=1)]

    def overrides(self) -> list[str]:
        """The settings that the file decides."""
        shape = [f"episode.{key}={value}" for key, value in self.shape]
        return [*shape, f"eval.split={self.split}", f"eval.episodes={len(self.episodes)}"]

    def episodes_of(self, dataset: Dataset, which: EvalSettings, shape: EpisodeSettings) -> Episodes:
        """As rows of the data set. Settings or data that do not fit the file are refused."""
        wrong = [f"episode.{key}={value}" for key, value in shape if value != getattr(self.shape, key)]
        wrong += [f"eval.split={which.split}"] * (which.split != self.split)
        wrong += [f"eval.episodes={which.episodes}"] * (which.episodes > len(self.episodes))
        if wrong:
            raise UserError(f"leave out {' '.join(wrong)}: the episode file has {' '.join(self.overrides())}")
        counts = np.array([entry.count for entry in dataset.classes(self.split)])
        rows, classes = self._rows(dataset), np.arange(len(counts)).repeat(counts)
        table = [_checked(n, episode, rows, classes, shape) for n, episode in enumerate(self.episodes)]
        return _Listed(counts, shape, *map(np.stack, zip(*table, strict=True)))

    def _rows(self, dataset: Dataset) -> np.ndarray:
        """An image is known by its content, so the data may have been prepared again into other shards."""
        rows: dict[tuple[str | None, str, int], int] = {}
        for row, image in enumerate(_images_of(dataset, self.split)):
            rows |= {(name, image.sha256, image.rotation): row for name in (image.file, image.class_name)}
        found = [
            rows.get((i.file, i.sha256, i.rotation), rows.get((i.class_name, i.sha256, i.rotation), -1))
            for i in self.images
        ]
        if missing := found.count(-1):
            first = self.images[found.index(-1)]
            raise UserError(
                f"the episode file does not fit the data: {missing:,} of its {len(found):,} images are not "
                f"in the {self.split} split of {dataset.name}, such as {first.file or first.sha256} of the "
                f"class {first.class_name!r}. Set data.path to the data that it was written for"
                + (f" ({self.data})." if self.data else ".")
            )
        return np.array(found, np.int64)


def read_episode_file(path: Path) -> EpisodeFile:
    try:
        return EpisodeFile.model_validate_json(path.expanduser().read_text("utf-8-sig", errors="replace"))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
        raise UserError(f"{path} is damaged, or is no episode file of format version 1: {cause}") from None


def write_episode_file(path: Path, dataset: Dataset, which: EvalSettings, episodes: Episodes) -> None:
    path = path.expanduser()
    if path.exists():
        try:
            read_episode_file(path)
        except UserError:
            raise UserError(f"{path} exists, and is not an episode file: choose another name") from None
    rows = np.concatenate(list(episodes.rows_of(range(which.episodes))))
    (used, places), images, s = np.unique_inverse(rows), _images_of(dataset, which.split), episodes.support
    file = EpisodeFile(
        format_version=1,
        data=dataset.name,
        split=which.split,
        shape=episodes.shape,
        images=[images[row] for row in used],
        episodes=[Episode(support=row[:s], query=row[s:]) for row in places.tolist()],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, file.model_dump_json(by_alias=True) + "\n")


def _images_of(dataset: Dataset, split: str) -> list[Image]:
    """One for each row."""
    stored = ((file, hashlib.sha256(content).hexdigest()) for file, content in dataset.files(split))
    angles: Any = dataset.angles
    images = []
    for entry in dataset.stored_classes(split):
        members = list(islice(stored, entry.count))
        images += [
            Image(class_name=entry.name, sha256=digest, file=file, rotation=rotation)
            for rotation in angles
            for file, digest in members
        ]
    return images


def _checked(
    number: int, episode: Episode, rows: np.ndarray, classes: np.ndarray, shape: EpisodeSettings
) -> tuple[np.ndarray, np.ndarray]:
    """The episode's rows and labels, with the support class by class."""

    def require(holds: object, fault: str) -> None:
        if not holds:
            raise UserError(f"episode {number} of the episode file {fault}")

    places, s, ways = episode.support + episode.query, len(episode.support), shape.ways
    require(max(places, default=0) < len(rows), "names an image that is not in its list")
    rows = rows[places]
    require(len(set(rows)) == len(rows), "holds an image twice")
    order = {c: label for label, c in enumerate(dict.fromkeys(classes[rows]))}
    labels = np.array([order[c] for c in classes[rows]], np.int64)
    shots, queries = (np.bincount(part, minlength=ways).tolist() for part in (labels[:s], labels[s:]))
    require(shots == [shape.shots] * ways, f"is not {ways}-way {shape.shots}-shot")
    require(len(order) == ways, "has a query of none of its support's classes")
    require(sum(queries) == ways * shape.queries, f"does not have {ways} x {shape.queries} queries")
    require(shape.query_dirichlet or len(set(queries)) == 1, "has uneven queries, and no query_dirichlet")
    grouped = np.r_[labels[:s].argsort(kind="stable"), s : len(rows)]
    return rows[grouped], labels[grouped]


class _Listed(Episodes):
    def __init__(
        self, counts: np.ndarray, shape: EpisodeSettings, rows: np.ndarray, labels: np.ndarray
    ) -> None:
        super().__init__(counts, shape, 0, Stream.TEST)
        places, s = np.tile(np.arange(self.images), (len(rows), 1)), self.support
        # A file may list the queries class by class, and then a query's position would give its label away.
        places[:, s:] = s + uniforms(0, self.stream, range(len(rows)), self.images - s).argsort(1)
        self.listed = Draw(np.take_along_axis(rows, places, 1), np.take_along_axis(labels, places, 1), places)

    def draw(self, indices: Sequence[int]) -> Draw:
        return Draw(*(part.take(np.array(indices, np.int64), 0, mode="wrap") for part in self.listed))

    def facts(self, count: int) -> dict[str, Any]:
        return {
            "episode_seed": None,
            "episodes_hash": hashlib.sha256(self.listed.rows[:count].tobytes()).hexdigest(),
        }
