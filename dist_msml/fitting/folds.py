"""Deals images to folds, so that no image is ever scored by a head that has seen a near-duplicate of it."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from dist_msml.data.fingerprints import NEAR

FOLDS = 5
ALWAYS_TRAINED_ON = -1
#: Near-duplicates lie within this share of the usual distance between features. One pair of different
#: photos of a class in a thousand does too, and a photo and its flipped copy nearly always do.
CLOSE = 0.25
#: Pictures whose fingerprints differ in more than SIMILAR bits, as most unrelated ones do, must be nearer.
VERY_CLOSE, SIMILAR = 0.1, 20
#: A class of so few images may be all near-duplicates, and then says nothing of the usual distance.
FEW, NEAR_AMONG_FEW = 3, 14
FLIPPED = np.uint64(0x5555555555555555)  # a flip changes the signs of the odd frequencies across
ROWS_AT_ONCE = 512


def near_duplicates(features: Tensor, labels: Tensor, fingerprints: np.ndarray) -> np.ndarray:
    """A group's number for each image. A fingerprint of 0 is unknown.

    Two images are joined if their features are close beside those of other classes, and if they either have
    near fingerprints or are also close beside the other images of their class.
    """
    rows, pairs = F.normalize(features, dim=-1), [np.empty((2, 0), int)]
    for some in torch.arange(len(rows)).split(ROWS_AT_ONCE):
        distances, same = 1 - rows[some] @ rows.T, labels[some, None] == labels
        others = torch.where(same, torch.nan, distances)
        distances[torch.arange(len(some)), some] = torch.nan
        own = torch.where(same, distances, torch.nan).nanquantile(
            0.5, 1, keepdim=True, interpolation="higher"
        )
        left, right = (distances <= CLOSE * others.nanmedian(1, keepdim=True).values).nonzero().T
        nearness = (distances[left, right] / own[left, 0]).numpy()
        a, b = fingerprints[some[left].numpy()], fingerprints[right.numpy()]
        apart = np.minimum(np.bitwise_count(a ^ b), np.bitwise_count(a ^ b ^ FLIPPED))
        few = (same[left, right] & (same.sum(1)[left] <= FEW)).numpy()
        alike = np.where((a == 0) | (b == 0), few, apart <= np.where(few, NEAR_AMONG_FEW, NEAR))
        close = nearness <= np.where(apart <= SIMILAR, CLOSE, VERY_CLOSE)
        pairs.append(np.stack([some[left].numpy(), right.numpy()])[:, close | alike])
    ends = np.concatenate(pairs, 1)
    links = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(len(rows), len(rows)))
    return np.asarray(connected_components(links, directed=False)[1])


def deal(groups: np.ndarray, labels: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Each image's fold. A class's groups take turns.

    The only group of a class is never held out, and nor is what the backbone has `seen`.
    """
    classes, members = np.unique(np.stack([labels, groups]), axis=1)
    alone = members[np.bincount(classes)[classes] == 1]
    firsts = np.unique(groups, return_index=True)[1]
    order = np.lexsort((np.random.default_rng(0).random(len(firsts)), labels[firsts]))
    order = order[~np.isin(order, [*alone, *groups[seen]])]
    folds = np.full(len(firsts), ALWAYS_TRAINED_ON)
    folds[order] = np.arange(len(order)) % FOLDS
    return folds[groups]
