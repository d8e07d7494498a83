"""Recognising a class that some weights were trained on, also once it is grown, renamed or saved again."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from dist_msml.core.errors import UserError
from dist_msml.data.dataset import Dataset
from dist_msml.data.fingerprints import DTYPE, overlaps
from dist_msml.data.manifest import ImageClass
from dist_msml.data.names import read_names, spelling

SKETCHED_PICTURES = 40_000
"""Weights record all the fingerprints of a split up to this size, and a share of a larger one."""
SMALLEST_SKETCH = 16
SHORT_HASH = 16


class Identity(NamedTuple):
    """A class, by its exact pixels, by its name where that says something, and by its pictures."""

    hash: str
    whole_name: str
    last_name: str
    size: int
    sketch: bytes

    def text(self, pictures: int) -> str:
        # Pictures lie in the order of their hashes, so the first few are a fair sample.
        sketch = base64.b64encode(self.sketch[: pictures * DTYPE.itemsize]).decode()
        return f"2:{self.hash}:{self.whole_name}:{self.last_name}:{self.size}:{sketch}"

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            version, pixels, whole, last, size, sketch = text.split(":")
            identity = cls(pixels, whole, last, int(size), base64.b64decode(sketch, validate=True))
            if version == "2" and not len(identity.sketch) % DTYPE.itemsize:
                return identity
        except ValueError:
            pass
        raise UserError("the weights' record of their training classes is damaged, or from a newer dist-msml")


def class_identities(dataset: Dataset, splits: Iterable[str]) -> list[str]:
    """What weights record of the classes that they are trained on. A class's rotations share one record."""
    recorded = []
    for split in splits:
        classes = identities_of(dataset, split)
        pictures = max(SMALLEST_SKETCH, SKETCHED_PICTURES // len(classes))
        recorded += [identity.text(pictures) for identity in classes]
    return recorded


def seen_classes(dataset: Dataset, split: str, identities: Iterable[str]) -> list[str]:
    """The names of the classes of `split` that are among these recorded ones."""
    texts = list(identities)
    records = [Identity.parse(text) for text in texts if ":" in text]
    hashes = {text[:SHORT_HASH] for text in texts if ":" not in text}  # Older weights hold nothing else.
    hashes.update(record.hash for record in records)
    # `prepare` has kept this set's other splits apart from this one, by rules that the user may have chosen.
    # With format version 1 it compared neither their pictures nor the spellings of their names.
    apart = {c.hash[:SHORT_HASH]: c for s in dataset.splits if s != split for c in dataset.stored_classes(s)}
    records = [r for r in records if r.hash not in apart or not apart[r.hash].fingerprints]
    known = {j for _, j in same_classes(records, identities_of(dataset, split))} if records else set()
    spelt = {spelling(c.name) for short, c in apart.items() if short in hashes}
    known.update(j for j, c in enumerate(dataset.stored_classes(split)) if spelling(c.name) in spelt)
    rotations = len(dataset.angles)
    return [
        c.name
        for row, c in enumerate(dataset.classes(split))
        if row // rotations in known or any(h[:SHORT_HASH] in hashes for h in (c.hash, *c.earlier_hashes))
    ]


def identities_of(dataset: Dataset, split: str) -> list[Identity]:
    others = [c.name for s in dataset.splits if s != split for c in dataset.stored_classes(s)]
    return identify(dataset.stored_classes(split), dataset.fingerprints(split), others)


def identify(
    classes: Sequence[ImageClass], fingerprints: Sequence[bytes], other_names: Sequence[str] = ()
) -> list[Identity]:
    """The identities of `classes`, in a data set whose further classes have `other_names`."""
    names = read_names([*(c.name for c in classes), *other_names])
    return [
        Identity(c.hash[:SHORT_HASH], _digest(name.whole), _digest(name.last), c.count, sketch)
        for c, sketch, name in zip(classes, fingerprints, names, strict=False)
    ]


def same_classes(records: Sequence[Identity], classes: Sequence[Identity]) -> list[tuple[int, int]]:
    """Pairs of indices (record, class) that are one class. `owl` is `zoo/owl`, but `farm/owl` need not be."""
    index: dict[tuple[str, str], list[int]] = defaultdict(list)
    for j, c in enumerate(classes):
        for key in (("hash", c.hash), ("whole", c.whole_name), ("last", c.last_name)):
            index[key].append(j)
    pairs = overlaps([r.sketch for r in records], [r.size for r in records], [c.sketch for c in classes])
    for i, r in enumerate(records):
        keys = [("hash", r.hash), ("whole", r.whole_name), ("whole", r.last_name), ("last", r.whole_name)]
        pairs += [(i, j) for key in keys if key[1] for j in index[key]]
    return sorted(set(pairs))


def _digest(name: str) -> str:
    """Weights get passed on, and class names can be private."""
    return name and hashlib.sha256(name.encode(errors="replace")).hexdigest()[:SHORT_HASH]
