"""Embeds labelled images once, and adds them to those of an earlier classifier."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from PIL import Image
from torch import Tensor

from dist_msml.core.errors import UserError, say, some
from dist_msml.data.fingerprints import fingerprints_of
from dist_msml.data.names import spelling
from dist_msml.fitting.seen import trained_on
from dist_msml.inference.classifier import Classifier, Learner
from dist_msml.inference.inputs import Picture, name_of, read_pictures
from dist_msml.inference.labelled import Label, refuse

SAME = 0.999  # the cosine between the features of two copies of a picture


class Item(NamedTuple):
    label: Label
    name: str
    #: Of its pixels, and a perceptual one. Both are 0 where unknown.
    hash: int
    fingerprint: int
    #: Whether the backbone was trained on it.
    seen: bool
    features: Tensor
    #: None for an image of an earlier classifier.
    picture: Picture = None


def items_of(classifier: Classifier) -> list[Item]:
    """Those of a classifier whose support set is features."""
    fit, support, backbone = classifier.fit, classifier.support.cpu(), classifier.learner.method.backbone
    if backbone.spatial:
        support = support.unflatten(1, (-1, backbone.map_shape[2])).mean(1)
    labels = labels_of(classifier)
    names = fit.names if fit else [f"earlier image {place}" for place in range(len(labels))]
    hashes = fit.tensors["hashes"].tolist() if fit else [(0, 0, False)] * len(labels)
    return [
        Item(label, name, own, fingerprint, bool(seen), row)
        for label, name, (own, fingerprint, seen), row in zip(labels, names, hashes, support, strict=True)
    ]


def labels_of(classifier: Classifier) -> list[Label]:
    return [
        label for label, shots in zip(classifier.classes, classifier.shots, strict=True) for _ in range(shots)
    ]


def as_earlier(classes: dict[Label, list[Picture]], earlier: list[Label]) -> dict[Label, list[Picture]]:
    """`Snow_Owl` joins an earlier `snow owl`, and so does `birds/snow owl`, or the other way round."""
    known = {f"/{spelling(str(label))}": label for label in earlier}
    names = {label: f"/{spelling(str(label))}" for label in classes}
    joined: dict[Label, list[Picture]] = {}
    for label, name in names.items():
        matches = [old for path, old in known.items() if path.endswith(name)]
        for path, old in known.items():
            if name.endswith(path) and sum(other.endswith(path) for other in names.values()) == 1:
                matches.append(old)
        matches = [label] if label in earlier else [known[name]] if name in known else matches
        if len(matches) > 1:
            raise UserError(f"{label} could be any of the earlier classes {some(matches)}: name it in full")
        if matches and str(matches[0]) != str(label):
            say(f"{label} is taken for the earlier class {matches[0]}.")
        joined.setdefault(matches[0] if matches else label, []).extend(classes[label])
    if new := [label for label in joined if label not in earlier]:
        say(f"New classes: {some(new)}")
    return joined


def gather(learner: Learner, classes: dict[Label, list[Picture]], earlier: list[Item]) -> list[Item]:
    """Copies within a class count once. An earlier image that comes again takes its new label."""
    labelled = [(label, picture) for label, pictures in classes.items() for picture in pictures]
    features, faults = {item.hash: item.features for item in earlier}, list[str]()
    hashes: dict[int, tuple[int, int]] = {}

    def unseen() -> Iterator[tuple[int, np.ndarray]]:
        """After an unreadable image it only reads on, to name them all."""
        seen, pictures = set(features), (picture for _, picture in labelled)
        for place, pixels in read_pictures(pictures, learner.settings.data, faults.append, direct=True):
            hashes[place] = _hashes(pixels)
            if not faults and hashes[place][0] not in seen:
                seen.add(hashes[place][0])
                yield place, pixels

    for places, rows in learner.inputs(unseen(), len(labelled), "embed"):
        if not rows.isfinite().all():
            raise UserError("the backbone gives features that are not finite for these images")
        features |= {hashes[place][0]: row for place, row in zip(places, rows.cpu(), strict=True)}
    refuse(faults)
    seen = {list(classes)[at] for at in trained_on(learner, list(classes.values()))}
    names = [
        name_of(picture, at, f" of class {label}")
        for label in classes
        for at, picture in enumerate(classes[label])
    ]
    new: dict[tuple[Label, int], Item] = {}
    for place, (label, picture) in enumerate(labelled):
        own, fingerprint = hashes[place]
        item = Item(label, names[place], own, fingerprint, label in seen, features[own], picture)
        new.setdefault((label, own), item)
    if copies := len(labelled) - len(new):
        say(f"Exact copies within a class, left out: {copies:,}")
    labels = Counter(own for _, own in new)
    if twice := sorted((item.hash, item.name) for item in new.values() if labels[item.hash] > 1):
        say(f"The same picture has several labels: {some((name for _, name in twice), 10)}")
    return _merged(earlier, list(new.values()))


def _merged(earlier: list[Item], new: list[Item]) -> list[Item]:
    """An earlier image without a hash is known again by its features."""
    rows = F.normalize(torch.stack([item.features for item in new]))
    pairs = {(item.label, item.hash) for item in new}
    hashes, seen = {item.hash for item in new}, {item.hash for item in earlier if item.seen}
    kept = [
        item
        for item in earlier
        if not (item.hash in hashes if item.hash else (rows @ F.normalize(item.features, dim=0)).max() > SAME)
    ]
    if moved := [
        item.name for item in earlier if item.hash in hashes and (item.label, item.hash) not in pairs
    ]:
        say(f"Earlier images that now have another label: {some(moved)}")
    return [*kept, *(item._replace(seen=item.seen or item.hash in seen) for item in new)]


def _hashes(pixels: np.ndarray) -> tuple[int, int]:
    (fingerprint,) = fingerprints_of([Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)])
    own, perceptual = np.frombuffer(xxhash.xxh3_64_digest(pixels.data) + fingerprint, "<i8").tolist()
    return own, perceptual


def hash_table(items: list[Item]) -> Tensor:
    return torch.tensor([(item.hash, item.fingerprint, item.seen) for item in items])
