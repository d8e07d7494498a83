"""The manifest of a prepared data set: its classes, its shards, and the hashes that vouch for both."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from dist_msml.core.errors import UserError
from dist_msml.data import SPLITS

FORMAT_VERSION = 2
MANIFEST = "manifest.json"

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class ImageClass(Record):
    name: str
    count: PositiveInt
    hash: Sha256
    """Of the class's pixels, whatever its name and its files' names."""
    fingerprints: bytes = Field(default=b"", repr=False)
    """Eight bytes for each picture, in the order of its rows. Format version 1 has none."""
    earlier_hashes: tuple[Sha256, ...] = ()
    """What `hash` was before the class grew or lost its copies. Older weights know a class only by that."""

    @model_validator(mode="after")
    def _fingerprints_agree(self) -> Self:
        if len(self.fingerprints) not in (0, 8 * self.count):
            raise ValueError("its fingerprints do not match its count")
        return self


class Draw(Record):
    """How `prepare` split the classes that the source left to it."""

    seed: int
    fractions: tuple[float, float, float]


class Shard(Record):
    file: Annotated[str, Field(pattern=r"^\w[\w-]*\.tar$")]
    """A bare file name: a manifest cannot point at another folder, another host or a command."""
    count: PositiveInt
    bytes: PositiveInt
    sha256: Sha256
    index_sha256: Sha256 | None = None
    """Of `index_file`. Format version 1 has no index."""

    @property
    def index_file(self) -> str:
        return self.file.removesuffix(".tar") + ".idx"


class Split(Record):
    """The shards hold the images class by class, in the order of `classes`."""

    classes: Annotated[list[ImageClass], Field(min_length=1)]
    shards: list[Shard]

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        listed, stored = sum(c.count for c in self.classes), sum(s.count for s in self.shards)
        if listed != stored:
            raise ValueError(f"its classes have {listed} images and its shards {stored}")
        return self


class Manifest(Record):
    format_version: Literal[1, 2]
    name: str
    synthetic: bool
    rotations: Literal[1, 4]
    """With 4, each stored class stands for four: its images rotated by 0, 90, 180 and 270 degrees."""
    shorter_side: PositiveInt
    """Larger images were shrunk to this."""
    data_hash: Sha256
    draw: Draw | None = None
    splits: dict[str, Split]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.splits or not set(self.splits) <= set(SPLITS):
            raise ValueError(f"its splits must be among {', '.join(SPLITS)}")
        classes = {name: split.classes for name, split in self.splits.items()}
        check_disjoint(classes)
        for name, split in self.splits.items():
            files = [shard.file for shard in split.shards]
            if files != sorted(set(files)) or not all(file.startswith(f"{name}-") for file in files):
                raise ValueError(f"the shards of {name} are out of order, or belong to another split")
        if self.data_hash != hash_content(classes, self.rotations):
            raise ValueError("its classes do not match its data_hash")
        return self

    @property
    def shards(self) -> list[Shard]:
        return [shard for split in self.splits.values() for shard in split.shards]

    @property
    def files(self) -> set[str]:
        return {s.file for s in self.shards} | {s.index_file for s in self.shards if s.index_sha256}


def hash_content(classes: Mapping[str, list[ImageClass]], rotations: int) -> str:
    """A hash of which pixels form which class in which split. Names play no part."""
    content = {split: [(c.hash, c.count) for c in members] for split, members in classes.items()}
    return hashlib.sha256(json.dumps([rotations, content], sort_keys=True).encode()).hexdigest()


def check_disjoint(classes: Mapping[str, list[ImageClass]]) -> None:
    """Refuse a class that is in two splits, under one name or under two."""
    names: dict[str, str] = {}
    hashes: dict[str, tuple[str, str]] = {}
    for split, members in classes.items():
        for member in members:
            if (other := names.setdefault(member.name, split)) != split:
                raise UserError(f"class '{member.name}' is in two splits, {other} and {split}")
            other, twin = hashes.setdefault(member.hash, (split, member.name))
            if other != split:
                raise UserError(
                    f"one class is in two splits: '{twin}' ({other}) and '{member.name}' ({split}) "
                    "hold the same images"
                )


def parse_manifest(content: bytes, where: str) -> Manifest:
    try:
        fields = json.loads(content)
        version = fields["format_version"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{where} is damaged, or is not the manifest of a prepared data set") from None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{where} has format version {version}, and this dist-msml reads up to {FORMAT_VERSION}. "
            "Upgrade dist-msml, or prepare the data again with this one."
        )
    try:
        return Manifest.model_validate_json(json.dumps(fields))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))} {first['msg'].removeprefix('Value error, ')}".strip()
        raise UserError(f"{where} is damaged: {cause}. Prepare the data again.") from None
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
