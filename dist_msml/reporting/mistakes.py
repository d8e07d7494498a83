"""The page beside a fitted classifier: what it got wrong on images that it had not seen."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dist_msml.fitting.procedure import Fitted
from dist_msml.inference.inputs import read_pictures
from dist_msml.reporting.templates import template
from dist_msml.settings import DataSettings

MOST_PICTURES, MOST_CLASSES, NEEDIEST = 120, 30, 10
THUMBNAIL = DataSettings(resize=128, interpolation="bicubic")
#: A label is doubted where another class is this likely, and its own at most that.
SURE, UNLIKELY = 0.8, 0.05


class Mistake(NamedTuple):
    name: str
    label: str
    predicted: str
    probability: float
    #: A JPEG in base 64, unless the image came with an earlier classifier.
    thumbnail: str | None


def render_mistakes(fitted: Fitted, title: str) -> str:
    classifier, labels = fitted.classifier, fitted.labels.numpy()
    names, probabilities = [str(label) for label in classifier.classes], fitted.held_out.softmax(1).numpy()
    scored, predicted = ~np.isnan(probabilities[:, 0]), probabilities.argmax(1)
    top, own = probabilities.max(1), probabilities[np.arange(len(labels)), labels]
    wrong = [at for at in np.argsort(own, kind="stable") if scored[at] and predicted[at] != labels[at]]
    doubtful = (top >= SURE) & (own <= UNLIKELY)
    doubted, others = [at for at in wrong if doubtful[at]], [at for at in wrong if not doubtful[at]]
    confusion = np.zeros((len(names), len(names)), int)
    np.add.at(confusion, (labels[scored], predicted[scored]), 1)

    def shown(places: list[Any]) -> list[Mistake]:
        items = ((at, fitted.items[at]) for at in places[:MOST_PICTURES])
        return [
            Mistake(
                item.name, names[labels[at]], names[predicted[at]], float(top[at]), _thumbnail(item.picture)
            )
            for at, item in items
        ]

    tried, shots = confusion.sum(1), np.array(classifier.shots)
    missed = tried - confusion.diagonal()
    confused = missed + confusion.sum(0) - confusion.diagonal()
    drawn = np.sort(np.argsort(-confused, kind="stable")[:MOST_CLASSES])
    # A further image helps most where errors are likely and images are few.
    need = (missed + 1) / (tried + 2) / np.sqrt(shots)
    rivals = (confusion * ~np.eye(len(names), dtype=bool)).argmax(1)
    page = template("mistakes.html").render(
        title=title,
        estimate=classifier.estimate,
        names=names,
        shots=shots,
        doubted=(shown(doubted), len(doubted)),
        misjudged=(shown(others), len(others)),
        needy=[
            (at, names[rivals[at]] if missed[at] else "")
            for at in np.argsort(-need, kind="stable")[:NEEDIEST]
        ],
        drawn=drawn.tolist(),
        confusion=confusion,
        tried=tried,
    )
    return page.encode(errors="replace").decode()  # a file's name need not be text


def _thumbnail(picture: Any) -> str | None:
    for _, pixels in read_pictures(
        [] if picture is None else [picture], THUMBNAIL, lambda _: None, direct=True
    ):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=85)
        return base64.b64encode(buffer.getvalue()).decode()
    return None
