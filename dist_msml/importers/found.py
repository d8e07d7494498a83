"""What an importer returns, and how names give away a split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from dist_msml.core.errors import UserError, some
from dist_msml.data.blobs import Blob, SourceClass
from dist_msml.importers.tree import Files, Folder, clean_name

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
#: Also what a whole name may be. Inside a longer name, `base` and `novel` say nothing.
SPLIT_NAMES = SPLIT_WORDS | {"base": "train", "novel": "test"}
#: A folder or a label that says that its images have no class.
UNLABELLED = re.compile(
    r"(?i)[\W_]*(un(label+ed|sorted|classified|categori[sz]ed|annotated)|no[ _-]?labels?|not[ _-]label+ed"
    r"|to[ _-]?(sort|label|classify|predict))([ _-]?(images?|imgs|photos|data|pool|set|\d+))?"
    r"|(.*[\W_])?un(label+ed|annotated)([\W_].*)?"
)
#: What a folder that merely holds images is called, once any word for a split is taken away.
CONTAINER = re.compile(
    r"(?i)(images?|imgs?|jpe?gs?|jpegimages|pngs?|photos|pictures|data|label+ed"
    r"|(.*[ _-])?(images?|part|batch|chunk|shard)[ _-]?\d+)?"
)
#: Folders that may only hold images, or be the classes: machine parts, or batches of a product.
NUMBERED_PART = re.compile(r"(?i)(?!.*(image|train|val|test))(.*[ _-])?(part|batch)[ _-]?\d+")
_SHARD_MARK = re.compile(r"(?i)-of-\d+|-[0-9a-f]{8,}|(?<![a-z])(part|batch|chunk|shard|fold)[ _-]?\d+")
_SPLIT_WORD = re.compile(rf"(?i)(?<![^\W\d_])({'|'.join(SPLIT_NAMES)})\d*(?![^\W\d_])")


@dataclass
class Found:
    layout: str
    classes: dict[tuple[str | None, str], SourceClass] = field(default_factory=dict)
    read: list[Blob] = field(default_factory=list)
    """Files that were used but are not among the images: lists, labels, pickles."""
    notes: list[str] = field(default_factory=list)
    name: str | None = None
    rotations: int = 1
    loose: list[Blob] = field(default_factory=list)
    """Images that lie beside the class folders."""
    empty: list[str] = field(default_factory=list)
    """Folders without images that lie beside the class folders."""
    by_folders: bool = False
    """Whether folders alone name the classes."""
    _parts: dict[tuple[str, str | None, str], list[Blob]] = field(default_factory=dict)

    def add(self, split: str | None, label: str, images: list[Blob], origin: str) -> None:
        """Add to a class. `origin` tells apart the data sets of one source."""
        self.images(split, label).extend(images)
        self._parts.setdefault((origin, split, label), []).extend(images)

    def leave_out(self, split: str | None, name: str) -> None:
        del self.classes[split, name]
        self._parts = {k: v for k, v in self._parts.items() if (k[1], clean_name(k[2])) != (split, name)}

    def settle_sets(self, sets: str | None) -> None:
        """A name means one class wherever it stands. A number does so only within its own data set."""
        origins = list(dict.fromkeys(origin for origin, _, _ in self._parts))
        if len(origins) < 2 or sets == "join":
            return
        paths = {origin: tuple(origin.split("/")) for origin in origins}
        depth = min(shared_depth(paths.values()), min(map(len, paths.values())) - 1)
        names = {origin: "/".join(path[depth:]).strip("/") for origin, path in paths.items()}
        if sets == "separate":
            self.classes = {}
            for (origin, split, label), images in self._parts.items():
                self.images(split, f"{names[origin]}/{label}".lstrip("/")).extend(images)
            return
        users: dict[str, list[str]] = defaultdict(list)
        for origin, label in dict.fromkeys((origin, label) for origin, _, label in self._parts):
            users[label] += [names[origin] or "."] if is_numbered(label) else []
        if shared := [label for label, where in users.items() if len(where) > 1]:
            raise UserError(
                f"{some(users[shared[0]], separator=' and ')} each have classes numbered {some(shared, 3)}. "
                "Say what that means: --sets separate if they are different data sets, each with its own "
                "numbers, or --sets join if they are parts of one."
            )

    def images(self, split: str | None, label: str) -> list[Blob]:
        """The images of a class, to add to."""
        key = (split, clean_name(label))
        if key not in self.classes:
            self.classes[key] = SourceClass(key[1], split, [])
        return self.classes[key].images


def split_in(name: str) -> str | None:
    """The split that a name such as `Validation`, `seg_train` or `test-00001.parquet` speaks of."""
    words = [SPLIT_WORDS[word] for word in re.findall(r"[^\W\d_]+", name.lower()) if word in SPLIT_WORDS]
    return words[-1] if words else SPLIT_NAMES.get(os.path.splitext(name)[0].lower())


def without_split(name: str) -> str:
    """`seg_train` as `seg`, and `train2017` as nothing."""
    return _SPLIT_WORD.sub("", name).strip(" _-./")


def class_part(folder: Folder) -> Folder:
    """A path without the outer and inner folders that only name a split or hold images."""
    named = [i for i, name in enumerate(folder) if not CONTAINER.fullmatch(without_split(name))]
    return folder[named[0] : named[-1] + 1] if named else folder[-1:]


def is_numbered(label: str) -> bool:
    return bool(re.fullmatch(r"(?i)(c|cls|class|label|category|id)?[ _-]?\d+", label))


def sets_of(paths: Iterable[str]) -> dict[str, str]:
    """The data set that each file is part of: its path, without what names a split or numbers a shard.

    Only a name's last number can count shards, and only in a series that starts: `cifar10` is no shard.
    """
    names, series = {}, set()
    for path in set(paths):
        *folders, name = path.split("/")
        name = without_split(_SHARD_MARK.sub("", name.partition(".")[0]))
        stem = re.sub(r"\d+(?=\D*$)", "", name)
        whole, bare = ("/".join(filter(None, map(without_split, [*folders, n]))) for n in (name, stem))
        names[path] = whole, bare
        if re.search(r"((?<!\d)0\d*|\d{5}|(?<![^\W_])1)\D*$", name):
            series.add(bare)
    return {path: bare if bare in series else whole for path, (whole, bare) in names.items()}


def innermost_split(names: Iterable[str]) -> str | None:
    return next(filter(None, map(split_in, reversed(list(names)))), None)


def shared_depth(folders: Iterable[Folder]) -> int:
    """How many outer folders all of `folders` lie in. Their names say nothing about splits or classes."""
    levels = zip(*folders, strict=False)
    return sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))


def with_splits(files: Files) -> list[tuple[Blob, str | None]]:
    """Each file, with the split that its name or its folders give."""
    depth = shared_depth(files)
    return [
        (blob, innermost_split([*folder[depth:], os.path.basename(blob.name)]))
        for folder, blobs in files.items()
        for blob in blobs
    ]
