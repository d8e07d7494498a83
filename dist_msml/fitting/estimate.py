"""What held-out predictions say of the accuracy on fresh images, in percent."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import betaincinv
from torch import Tensor

from dist_msml.inference.labelled import Label

#: A held-out image's class lacks that image. Errors fall at most about as this power of a class's images.
LEARNING = 1.5
TOO_WIDE = 40.0


def estimate(
    held_out: Tensor, labels: np.ndarray, groups: np.ndarray, classes: Sequence[Label], seen: int = 0
) -> dict[str, Any]:
    """Near-duplicates count as one image. What cannot be measured is None. The backbone has `seen` some."""
    shares, scored = 1 / np.bincount(groups)[groups], ~held_out[:, 0].isnan().numpy()
    right = scored & (held_out.nan_to_num().argmax(1).numpy() == labels)
    sizes, tried, hits = (np.bincount(labels, shares * which) for which in (1, scored, right))
    recalls = [100 * hit / count if count else None for hit, count in zip(hits, tried, strict=True)]
    found: dict[str, Any] = dict.fromkeys(("accuracy", "balanced_accuracy", "interval"))
    if scored.any():
        low, high = _interval(sizes, tried, hits)
        found = {
            "accuracy": _rounded(100 * hits.sum() / tried.sum()),
            "balanced_accuracy": _rounded(np.mean([recall for recall in recalls if recall is not None])),
            "interval": [math.floor(100 * low), min(100, math.ceil(100 * high))],
        }
    if not speaks_for_all(int(np.count_nonzero(tried)), len(classes)):
        found["balanced_accuracy"] = None
    return found | {
        "recall": {str(label): _rounded(recall) for label, recall in zip(classes, recalls, strict=True)},
        "images": len(labels),
        "distinct_images": len(np.unique(groups)),
        "note": _note(found["interval"], int((tried == 0).sum()), seen),
    }


def speaks_for_all(scored_classes: int, classes: int) -> bool:
    return 4 * scored_classes >= 3 * classes


def _interval(sizes: np.ndarray, tried: np.ndarray, hits: np.ndarray) -> tuple[float, float]:
    """Clopper and Pearson's, widened for the images that a fold lacks and for those that were not scored."""
    count, right = tried.sum(), hits.sum()
    low = betaincinv(right, count - right + 1, 0.025) if right > 1e-9 else 0.0
    high = betaincinv(right + 1, count - right, 0.975) if count - right > 1e-9 else 1.0
    kept = np.average(np.maximum(1 - 1 / sizes, 0.5), weights=tried)
    high, measured = 1 - (1 - high) * kept**LEARNING, count / sizes.sum()
    return measured * low, measured * high + 1 - measured


def _note(interval: list[float] | None, unscored: int, seen: int) -> str | None:
    if seen:
        return (
            f"The backbone was trained on {seen:,} of these images, which therefore were "
            "not scored. To measure their classes, add other images, or start from another backbone."
        )
    if not interval:
        return "There are too few images to tell the accuracy: that takes two different images of a class."
    notes = {
        "There are too few images to tell the accuracy closely.": interval[1] - interval[0] > TOO_WIDE,
        f"{unscored} class(es) have no two different images, so their recall is unknown. "
        "The accuracy leaves them out, and the interval allows for them.": unscored > 0,
    }
    return " ".join(note for note, holds in notes.items() if holds) or None


def _rounded(value: Any) -> float | None:
    return None if value is None else round(float(value), 2)
