"""`fit` beside scikit-learn's logistic regression on the same backbone, over small draws from real data.

    python -m benchmarks.fit DATA... [--split test] [--draws 20] [--from START] [KEY=VALUE ...]

Each draw takes 10 classes of a prepared set. Their other images are the fresh ones, and the other classes'
images are the unknown ones. scikit-learn gets the backbone's features at unit length, and the C that is best
on each row's fresh images, which no tuning could beat.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from benchmarks.harness import describe
from dist_msml.core.errors import UserError
from dist_msml.core.process import tune_process
from dist_msml.data.blobs import Blob
from dist_msml.data.dataset import open_dataset
from dist_msml.fitting.collection import Item, gather
from dist_msml.fitting.procedure import fit_items
from dist_msml.fitting.start import Classes, open_start
from dist_msml.inference.classifier import Learner

WAYS, CLASSES, IMAGES, FRESH = 10, 20, 70, 5
STRENGTHS = (1, 10, 100, 1000, 10_000)
COLUMNS = ("fit", "logistic", "class weights", "covered", "width", "ECE", "known kept", "unknown caught")
Scores = dict[str, float]


def some_classes(path: Path, split: str) -> Classes:
    dataset = open_dataset(path)
    stored, files = dataset.stored_classes(split), dataset.files(split)
    every = {
        c.name: [Blob(name, "", content=content) for name, content in (next(files) for _ in range(c.count))][
            :IMAGES
        ]
        for c in stored
    }
    return {name: every[name] for name in list(every)[:: max(1, len(every) // CLASSES)][:CLASSES]}


def draws(items: list[Item], shots: int, uneven: bool, count: int) -> Iterator[tuple[list[Item], ...]]:
    """The labelled, the fresh and the unknown. An uneven class has from a quarter to 2.7 times `shots`."""
    random, classes = np.random.default_rng([shots, uneven]), defaultdict(list)
    for item in items:
        classes[item.label].append(item)
    for _ in range(count):
        members = [[own[at] for at in random.permutation(len(own))] for own in classes.values()]
        members = [members[at] for at in random.permutation(len(members))]
        wanted = np.round(shots * np.exp(uneven * random.uniform(-1.4, 1, WAYS))).astype(int)
        cuts = [
            (own, max(1, min(size, len(own) - FRESH))) for own, size in zip(members, wanted, strict=False)
        ]
        parts = [own[:cut] for own, cut in cuts], [own[cut:] for own, cut in cuts], members[WAYS:]
        yield tuple([item for own in part for item in own] for part in parts)


def calibration_error(probabilities: Tensor, answers: Tensor, weights: Tensor) -> float:
    """Over ten bins of confidence."""
    confidence, predicted = probabilities.max(1)
    gaps = weights * (confidence - (predicted == answers).float())
    return 100 * float(torch.bincount((10 * confidence).long().clamp_max(9), gaps).abs().sum())


def score(learner: Learner, labelled: list[Item], fresh: list[Item], unknown: list[Item]) -> Scores:
    """Accuracies weigh the classes equally. The interval is for fresh images in the labelled proportions."""
    classifier = fit_items(learner, labelled).classifier
    assert classifier.estimate
    labels, answers = (
        torch.tensor([classifier.classes.index(i.label) for i in part]) for part in (labelled, fresh)
    )
    seen, new, other = (torch.stack([item.features for item in part]) for part in (labelled, fresh, unknown))
    even = 1 / (WAYS * answers.bincount()[answers])
    alike = even * WAYS * labels.bincount()[answers] / len(labels)
    logits, strange = (classifier.head.logits(part.to(learner.world.device)).cpu() for part in (new, other))
    right = 100 * (logits.argmax(1) == answers).float()
    scores = {"fit": float(right @ even), "ECE": calibration_error(logits.softmax(1), answers, alike)}
    if interval := classifier.estimate["interval"]:
        low, high = interval
        scores |= {"covered": 100 * (low <= round(float(right @ alike), 2) <= high), "width": high - low}
    with suppress(UserError):  # too few images for a threshold
        scores["known kept"] = 100 * float((logits.amax(1) >= classifier.threshold()).float() @ alike)
        scores["unknown caught"] = 100 * float((strange.amax(1) < classifier.threshold()).float().mean())
    seen, new = (F.normalize(part[:, : learner.method.backbone.features]) for part in (seen, new))
    for name, weights in ("logistic", None), ("class weights", "balanced"):
        for strength in STRENGTHS:
            model = LogisticRegression(C=strength, class_weight=weights, max_iter=500)
            predicted = torch.from_numpy(model.fit(seen.numpy(), labels.numpy()).predict(new.numpy()))
            scores[f"{name} {strength}"] = 100 * float((predicted == answers).float() @ even)
    return scores


def summary(found: list[Scores]) -> Scores:
    means = {key: float(np.mean([s[key] for s in found if key in s])) for s in found for key in s}
    return means | {name: max(means[f"{name} {c}"] for c in STRENGTHS) for name in COLUMNS[1:3]}


def line(label: str, scores: Scores) -> str:
    return (
        f"| {label} | " + " | ".join(f"{scores[key]:.1f}" if key in scores else "" for key in COLUMNS) + " |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="+", metavar="DATA | KEY=VALUE")
    parser.add_argument("--split", default="test")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--from", dest="start", default="dinov2")
    options = parser.parse_intermixed_args()
    tune_process()
    warnings.filterwarnings("ignore", module="sklearn")
    print(f"| data, images a class | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    rows = []
    overrides, learner = [word for word in options.words if "=" in word], None
    for path in (Path(word) for word in options.words if "=" not in word):
        classes = some_classes(path, options.split)
        learner = learner or open_start(options.start, classes, overrides, trust_code=False)[0]
        items = gather(learner, classes, [])
        for shots, uneven in ((shots, uneven) for shots in (1, 5, 20) for uneven in (False, True)):
            rows.append(
                summary([score(learner, *draw) for draw in draws(items, shots, uneven, options.draws)])
            )
            print(line(f"{path.name}, {shots}{', uneven' * uneven}", rows[-1]), flush=True)
    assert learner
    print(line("mean", {key: float(np.mean([row[key] for row in rows if key in row])) for key in COLUMNS}))
    print("", describe(learner.world.device), sep="\n")


if __name__ == "__main__":
    main()
