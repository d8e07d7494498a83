"""Perceptual hashes, which a picture keeps when it is resized or saved again, and classes that share them."""

from collections.abc import Sequence

import numpy as np
import xxhash
from PIL import Image

DTYPE = np.dtype("<u8")
"""Manifests and weights hold fingerprints, so neither this nor `fingerprints_of` may change."""
SIDE = 16
NEAR = 5
"""Of 64 bits, how many may differ between two copies of a picture."""
NEAR_IN_A_CROWD = 3
MARGIN = 3
"""A copy must be so many bits nearer than pictures that only look alike."""
WINDOW = 4

_COSINES = np.cos(np.pi * np.arange(8)[:, None] * (np.arange(SIDE) + 0.5) / SIDE) * (2 / SIDE) ** 0.5


def fingerprints_of(images: Sequence[Image.Image]) -> list[bytes]:
    """Eight bytes for each: the signs of the lowest 8 x 8 frequencies of the picture in grey."""
    small = b"".join(
        image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4).tobytes()
        for image in images
    )
    waves = _COSINES @ np.frombuffer(small, np.uint8).reshape(-1, SIDE, SIDE) @ _COSINES.T
    # Plain colours, stripes and blocks have too few free signs to tell apart. Only exact copies match.
    plain = ((np.abs(waves) > 0.25).sum((1, 2)) < 24) | (np.linalg.matrix_rank(waves, tol=2) < 3)
    return [
        xxhash.xxh3_64_digest(image.convert("RGB").tobytes()) if exact else signs.tobytes()
        for image, exact, signs in zip(images, plain, np.packbits(waves > 1e-6, axis=2), strict=True)
    ]


def is_overlap(shared: float, smaller: int) -> bool:
    """Whether sharing so many pictures makes two classes one. The smaller of them holds `smaller`."""
    return shared >= max(2, min(smaller / 2, max(10, smaller / 10)))


def overlaps(
    sketches: Sequence[bytes], counts: Sequence[int], classes: Sequence[bytes] | None = None
) -> list[tuple[int, int]]:
    """Pairs (sketch, class) that hold the same pictures. Without `classes`, pairs among the sketches.

    A class is the fingerprints of all its pictures. A sketch is those of some of a class's `count` pictures.
    """
    ours, our_class = _flattened(sketches)
    theirs, their_class = _flattened(sketches if classes is None else classes)
    left, right, distance = _near_pairs(ours, theirs)
    if classes is None:
        near = np.compress(our_class[left] != their_class[right], [left, right, distance], axis=1)
        left, right, distance = near
    copies = _copies(left, their_class[right], distance) & (distance <= _reach(ours)[left])
    found: dict[tuple[int, int], tuple[set[int], set[int]]] = {}
    for a, b in zip(left[copies].tolist(), right[copies].tolist(), strict=True):
        sides = found.setdefault((int(our_class[a]), int(their_class[b])), (set(), set()))
        sides[0].add(a)
        sides[1].add(b)
    sampled, sizes = np.bincount(our_class), np.bincount(their_class)
    return [
        (i, j)
        for (i, j), sides in found.items()
        if (hits := min(map(len, sides))) > 1
        and is_overlap(hits * counts[i] / sampled[i], min(counts[i], int(sizes[j])))
    ]


def _flattened(classes: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.array([len(c) // DTYPE.itemsize for c in classes], int)
    return np.frombuffer(b"".join(classes), DTYPE), np.repeat(np.arange(len(classes)), sizes)


def _near_pairs(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Indices of near fingerprints and their distances, without comparing all pairs.

    Two that start with the same bits are neighbours once sorted, and each byte gets a turn at the start.
    """
    pairs = [np.empty(0, np.int64)]
    for shift in range(0, 64 if len(theirs) else 0, 8):
        a, b = ((x << shift) | (x >> (64 - shift) % 64) for x in (ours, theirs))
        our_order, their_order = np.argsort(a, kind="stable"), np.argsort(b, kind="stable")
        a, b = a[our_order], b[their_order]
        places = np.searchsorted(b, a)
        for offset in range(-WINDOW, WINDOW + 1):
            at = np.clip(places + offset, 0, len(b) - 1)
            near = np.bitwise_count(a ^ b[at]) <= NEAR + MARGIN
            pairs.append(our_order[near] * len(b) + their_order[at[near]])
    left, right = np.divmod(np.unique(np.concatenate(pairs)), max(1, len(theirs)))
    return left, right, np.bitwise_count(ours[left] ^ theirs[right]).astype(int)


def _reach(prints: np.ndarray) -> np.ndarray:
    """How far a copy of each picture may be: less where others crowd around it, as around a plain stroke."""
    distinct, places = np.unique(prints, return_inverse=True)
    others = np.bincount(_near_pairs(distinct, distinct)[0], minlength=len(distinct)) - 1
    return np.maximum(NEAR_IN_A_CROWD, NEAR - others)[places]


def _copies(picture: np.ndarray, other_class: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Which near pairs are copies. A picture that is about as near to three classes is a copy of none.

    That is how photos from one fixed camera look, or round fruit on white.
    """
    order = np.lexsort((distance, picture))
    links = picture[order] * (other_class.max(initial=0) + 1) + other_class[order]
    nearest = order[np.sort(np.unique(links, return_index=True)[1])]  # For each picture, class by class.
    third = nearest[2:][picture[nearest[2:]] == picture[nearest[:-2]]]
    limit = np.full(picture.max(initial=0) + 1, NEAR + MARGIN + 1)
    np.minimum.at(limit, picture[third], distance[third])
    return np.asarray(distance + MARGIN < limit[picture])
