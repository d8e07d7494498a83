"""The first test episode, kept in the run's folder so that a report needs neither the data nor the model."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from dist_msml.evaluation.scoring import Scorer

THUMBNAIL = 84
MOST_WAYS, MOST_SHOTS, MOST_QUERIES = 10, 3, 10  # what is kept to show


def sample_episode(scorer: Scorer, logits: Tensor) -> dict[str, Any]:
    """logits [q, ways] are those of the first episode. It waits for no other rank."""
    shape, s = scorer.shape, scorer.episodes.support
    (rows,), (labels,), _ = scorer.episodes.draw([0])
    (images,) = scorer.pool.stream([rows], once=True)
    confidence, guesses = (values.cpu().numpy() for values in logits.softmax(-1).max(-1))
    pixels, classes = images.cpu().numpy(), scorer.dataset.classes(scorer.which.split)
    firsts = np.searchsorted(scorer.episodes.starts, rows[: s : shape.shots], side="right") - 1
    ways = [
        {
            "support": [_thumbnail(pixels[at]) for at in np.flatnonzero(labels[:s] == way)[:MOST_SHOTS]],
            "queries": [
                {"image": _thumbnail(pixels[s + at]), "guess": int(guesses[at]), "p": float(confidence[at])}
                for at in np.flatnonzero(labels[s:] == way)[:MOST_QUERIES]
            ],
        }
        for way in range(min(shape.ways, MOST_WAYS))
    ]
    return {
        "names": [classes[index].name for index in firsts],
        "correct": int((guesses == labels[s:]).sum()),
        "total": len(guesses),
        "ways": ways,
    }


def _thumbnail(pixels: np.ndarray) -> str:
    """uint8 [size, size, channels] -> a JPEG in base64"""
    image, file = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
