"""The first test episode, kept in the run's folder so that a report needs neither the data nor the model."""

import base64
import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dist_msml.data.augment import Transform
from dist_msml.data.dataset import Dataset
from dist_msml.data.tasks import Tasks
from dist_msml.evaluation.scoring import Scorer
from dist_msml.methods import FeatureMethod, Method

THUMBNAIL = 84
MOST_WAYS, MOST_SHOTS, MOST_QUERIES = 10, 3, 10  # what is kept to show


@torch.no_grad()
def sample_episode(scorer: Scorer, method: Method, dataset: Dataset) -> dict[str, Any]:
    """Call it after `scorer.score`. It waits for no other rank."""
    shape, rows = scorer.settings.episode, scorer.episodes.rows([0])
    (images,) = scorer.pool.stream([rows], once=True)
    confidence, guesses = _logits(scorer, method, rows, images).float().softmax(-1).max(-1)
    s, pixels = shape.ways * shape.shots, images[0].cpu().numpy()
    classes = dataset.classes(scorer.split)
    firsts = np.searchsorted(scorer.episodes.starts, rows[0, : s : shape.shots], side="right") - 1
    ways = [
        {
            "support": [
                _thumbnail(pixels[at]) for at in range(way * shape.shots, s)[: shape.shots][:MOST_SHOTS]
            ],
            "queries": [
                {"image": _thumbnail(pixels[s + at]), "guess": int(guesses[at]), "p": float(confidence[at])}
                for at in range(way * shape.queries, (way + 1) * shape.queries)[:MOST_QUERIES]
            ],
        }
        for way in range(min(shape.ways, MOST_WAYS))
    ]
    return {
        "names": [classes[index].name for index in firsts],
        "correct": int((guesses == scorer.query_labels).sum()),
        "total": len(guesses),
        "ways": ways,
    }


def _logits(scorer: Scorer, method: Method, rows: np.ndarray, images: Tensor) -> Tensor:
    """[q, ways], by the same road as the score"""
    ways, last = scorer.settings.episode.ways, [max(method.stages)]
    if scorer.bank is not None and isinstance(method, FeatureMethod):
        return method.classify(*scorer.bank.tasks(rows, scorer.support_labels), ways, last)[0, 0]
    transform = Transform(scorer.settings.data, scorer.world.device)
    with scorer.world.autocast():
        logits: Tensor = method(Tasks(transform(images), scorer.support_labels[None], ways), last)
    return logits[0, 0]


def _thumbnail(pixels: np.ndarray) -> str:
    """uint8 [size, size, channels] -> a JPEG in base64"""
    image, file = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
