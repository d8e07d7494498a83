"""Scores 1,000 episodes with each head that easyfsl has, against easyfsl, on one core.

    python -m benchmarks.heads [1-shot] [5-shot] [sizes]

Both sides get the same generated features, of ResNet-12's size and already transformed, and the same
settings. Ours takes batches as large as `evaluate` does. easyfsl takes one episode at a time, so it is timed
on the first few, and its time is scaled to 1,000. Times are CPU time, which other programs disturb little.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from easyfsl import methods as easyfsl
from torch import Tensor, nn

from benchmarks.harness import Row, Work, run_suites, sized
from dist_msml.core.world import World
from dist_msml.evaluation.runner import TaskRunner
from dist_msml.methods import FeatureMethod, build_on, resolve
from dist_msml.models.backbone import Backbone
from dist_msml.settings.recipes import overridden

EPISODES, WAYS, QUERIES, FEATURES, ROUNDS = sized(1000, 2), 5, 15, 640, sized(3, 2)


class Rival(NamedTuple):
    theirs: Callable[[], Any]
    #: The settings under which our head computes what theirs does by default.
    settings: dict[str, Any]
    #: Turns their output into our logits, up to a constant for each query.
    logits: Callable[[Tensor], Tensor] = lambda scores: scores
    #: How many episodes theirs is timed on.
    episodes: int = 200
    #: For the probabilities.
    tolerance: float = 1e-4


AS_BD_CSPN = {"temperature": 1, "pseudo_labels": None, "shift": "rectification"}
RIVALS = {
    "protonet": Rival(easyfsl.PrototypicalNetworks, {"metric": "euclidean"}, lambda scores: -scores.square()),
    "simpleshot": Rival(easyfsl.SimpleShot, {"metric": "cosine", "temperature": 1}),
    "baseline++": Rival(easyfsl.Finetune, {"steps": 200, "lr": 1e-4, "temperature": 1}, episodes=8),
    "tim": Rival(
        easyfsl.TIM,
        {"metric": "cosine", "steps": 50, "lr": 1e-4, "temperature": 10, "support_weight": 1},
        lambda scores: 10 * scores,
        episodes=12,
    ),
    # The features have had their power already. easyfsl's Sinkhorn stops at a tolerance, and ours at a count.
    "pt-map": Rival(
        partial(easyfsl.PTMAP, power_factor=1), {"steps": 10, "centre_task": False}, torch.log, 8, 1e-3
    ),
    "bd-cspn": Rival(easyfsl.BDCSPN, AS_BD_CSPN),
    # easyfsl stops once its objective has nearly settled, and ours takes every step.
    "laplacianshot": Rival(easyfsl.LaplacianShot, AS_BD_CSPN, torch.log, 100, 1e-2),
}


def build_head(name: str, features: int, **keys: Any) -> FeatureMethod:
    """On a backbone that passes features through."""
    own = {f"method.{key}": value for key, value in (keys | {"name": name}).items()}
    head = build_on(Backbone(nn.Flatten(), "frozen", features, 1), resolve(overridden(own)))
    assert isinstance(head, FeatureMethod)
    return head


def their_logits(rival: Rival, model: Any, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    """[tasks, q, ways]"""
    scores = []
    for task in range(len(support)):
        model.process_support_set(support[task], labels[task])
        scores.append(model(query[task]))
    return rival.logits(torch.stack(scores))


def episodes(shots: int) -> tuple[Tensor, Tensor, Tensor]:
    """Features that are not negative, of unit length, and about as hard to classify as mini-ImageNet's."""
    torch.manual_seed(0)
    basis = torch.randn(32, FEATURES)
    latent = 0.55 * torch.randn(20, 1, 32) + torch.randn(20, 600, 32)
    bank = F.normalize((latent @ basis).relu(), dim=-1)
    classes = torch.rand(EPISODES, 1, 20).argsort()[..., :WAYS]
    images = torch.rand(EPISODES, WAYS, 600).topk(shots + QUERIES).indices.mT
    support, query = (bank[classes, part].flatten(1, 2) for part in images.split([shots, QUERIES], 1))
    return support, torch.arange(WAYS).repeat(EPISODES, shots), query


def cpu_seconds(work: Work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def race(name: str, rival: Rival, tasks: tuple[Tensor, Tensor, Tensor]) -> Iterator[Row]:
    head, model, s = build_head(name, FEATURES, **rival.settings), rival.theirs(), tasks[0].shape[1]
    runner = TaskRunner(head, resolve(overridden({})).data, World(torch.device("cpu")))
    size = runner.tasks_at_once(s, WAYS * QUERIES, WAYS)
    batches = list(zip(*(part.split(size) for part in tasks), strict=True))
    support, labels, query = (part[: rival.episodes] for part in tasks)
    theirs = partial(their_logits, rival, model, support, labels, query)
    torch.testing.assert_close(
        head.classify(support, labels, query, WAYS, [1])[0].softmax(-1),
        theirs().softmax(-1),
        atol=rival.tolerance,
        rtol=0,
    )
    ours, scaled = [], []
    for _ in range(ROUNDS):
        ours.append(cpu_seconds(lambda: [head.classify(x, y, q, WAYS, [1]) for x, y, q in batches]))
        scaled.append(cpu_seconds(theirs) * EPISODES / len(support))
    times_of = {"ours": ours, f"easyfsl, from {len(support)} episodes": scaled}
    if name == "tim":  # what one would use in its place
        loop = build_head("msml", FEATURES, steps=20, step_size=0.03, use_queries=True)
        work = lambda: [loop.classify(x, y, q, WAYS, [20]) for x, y, q in batches]  # noqa: E731
        times_of["msml with queries"] = [cpu_seconds(work) for _ in range(ROUNDS)]
    for who, times in times_of.items():
        median = statistics.median(times)
        ratio = statistics.median(own / base for own, base in zip(times, ours, strict=True))
        low, _, high = statistics.quantiles(times, method="inclusive")
        yield Row(f"{name}, {s // WAYS}-shot", who, 1e3 * median, (high - low) / median, ratio, None, ROUNDS)


def suite(shots: int, device: torch.device) -> Iterator[Row]:
    tasks = episodes(shots)
    for name, rival in RIVALS.items():
        yield from race(name, rival, tasks)


def sizes(device: torch.device) -> Iterator[Row]:
    """Each head that needs no training, with its own defaults, far from the usual task."""
    for ways, shots, features, tasks in [(2, 1, 64, 200), (50, 10, 2048, 2)][: sized(None, 1)]:
        support, query = F.normalize(torch.rand(2, sized(tasks, 2), ways * shots, features), dim=-1)
        task = support, torch.arange(ways).repeat(len(support), shots), query, ways
        for name in (*RIVALS, "logistic", "soft-kmeans", "alpha-tim", "msml"):
            head = build_head(name, features)
            took = cpu_seconds(partial(head.classify, *task, list(head.stages)))
            yield Row(
                f"an episode of {ways} ways, {shots} shots, d={features}",
                name,
                1e3 * took / len(support),
                0,
                1,
                None,
                1,
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        run_suites({f"{shots}-shot": partial(suite, shots) for shots in (1, 5)} | {"sizes": sizes}, __doc__)
