"""Finds the images that a run's backbone was trained on. No fold can hold those out."""

from collections.abc import Iterable
from contextlib import suppress

from dist_msml.core.errors import UserError
from dist_msml.data.dataset import open_dataset
from dist_msml.data.fingerprints import fingerprints_of, overlaps
from dist_msml.data.identity import Identity, class_identities
from dist_msml.inference.classifier import Learner
from dist_msml.inference.inputs import Picture, whole_image


def trained_on(learner: Learner, classes: list[Iterable[Picture]]) -> set[int]:
    """Which of these classes share pictures with a class that the backbone has learned."""
    backbone, data = learner.method.backbone, learner.settings.data
    if data.path and any(":" not in text for text in backbone.seen_classes):
        with suppress(UserError):  # Weights of format version 1 record no pictures, but their data has them.
            backbone.seen_classes = class_identities(open_dataset(data.path), data.training_splits)
    if not (records := [Identity.parse(text) for text in backbone.seen_classes if ":" in text]):
        return set()
    ours = [
        b"".join(fingerprints_of([whole_image(picture, 0, direct=True)])[0] for picture in pictures)
        for pictures in classes
    ]
    return {at for _, at in overlaps([r.sketch for r in records], [r.size for r in records], ours)}
