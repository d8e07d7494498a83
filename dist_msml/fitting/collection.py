"""Embeds labelled images once, and adds them to those of an earlier classifier."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor

from dist_msml.core.errors import UserError, say, some
from dist_msml.data.fingerprints import fingerprints_of
from dist_msml.data.names import spelling
from dist_msml.inference.classifier import Classifier, Learner
from dist_msml.inference.inputs import Picture, name_of, read_pictures
from dist_msml.inference.labelled import Label, refuse


class Item(NamedTuple):
    label: Label
    name: str
    #: Of its pixels, and a perceptual one. Both are 0 where unknown.
    hash: int
    fingerprint: int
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
    hashes = fit.tensors["hashes"].tolist() if fit else [(0, 0)] * len(labels)
    return [
        Item(label, name, *own, row)
        for label, name, own, row in zip(labels, names, hashes, support, strict=True)
    ]


def labels_of(classifier: Classifier) -> list[Label]:
    return [
        label for label, shots in zip(classifier.classes, classifier.shots, strict=True) for _ in range(shots)
    ]


def as_earlier(classes: dict[Label, list[Picture]], earlier: list[Label]) -> dict[Label, list[Picture]]:
    """`Snow_Owl` joins an earlier `snow owl`."""
    known = {spelling(str(label)): label for label in earlier}
    joined: dict[Label, list[Picture]] = {}
    for label, pictures in classes.items():
        own = label if label in earlier else known.get(spelling(str(label)), label)
        if str(own) != str(label):
            say(f"{label} is taken for the earlier class {own}.")
        joined.setdefault(own, []).extend(pictures)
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
    new: dict[tuple[Label, int], Item] = {}
    for place, (label, picture) in enumerate(labelled):
        own, fingerprint = hashes[place]
        new.setdefault(
            (label, own), Item(label, name_of(picture, place), own, fingerprint, features[own], picture)
        )
    if copies := len(labelled) - len(new):
        say(f"Exact copies within a class, left out: {copies:,}")
    again = {own for _, own in new}
    if moved := [item.name for item in earlier if item.hash in again and (item.label, item.hash) not in new]:
        say(f"Earlier images that now have another label: {some(moved)}")
    return [*(item for item in earlier if item.hash not in again), *new.values()]


def _hashes(pixels: np.ndarray) -> tuple[int, int]:
    (fingerprint,) = fingerprints_of([Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)])
    own, perceptual = np.frombuffer(xxhash.xxh3_64_digest(pixels.data) + fingerprint, "<i8").tolist()
    return own, perceptual


def hash_table(items: list[Item]) -> Tensor:
    return torch.tensor([(item.hash, item.fingerprint) for item in items])
