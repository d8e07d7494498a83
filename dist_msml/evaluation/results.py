"""The final score of a run, and a finished run's score under other settings."""

from pathlib import Path
from typing import Any

import torch

from dist_msml.core.errors import UserError
from dist_msml.core.plugins import code_hash
from dist_msml.core.world import World
from dist_msml.data.augment import Transform
from dist_msml.data.episode_file import EpisodeFile, write_episode_file
from dist_msml.data.tasks import Tasks
from dist_msml.evaluation.checks import check_unseen, checked_episodes, open_data
from dist_msml.evaluation.fitting import fitted
from dist_msml.evaluation.interval import ci95
from dist_msml.evaluation.scoring import Scorer, Scores
from dist_msml.methods import Method
from dist_msml.runs.checkpoint import Provenance
from dist_msml.runs.trained import TrainedRun
from dist_msml.settings import Settings

FORMAT_VERSION = 2
COLLAPSED = 1e-4  # features that differ by less than this share of their size tell no images apart


def plugins_hash(settings: Settings) -> str | None:
    return code_hash([settings.method.name, settings.model.backbone])


def final_scores(scorer: Scorer, method: Method) -> Scores:
    """A backbone that has collapsed gets an error, not a result of chance with an interval of zero."""
    scores = scorer.score(method)
    if scores.final.mean() < 110 / scorer.shape.ways and scorer.world.any(_collapsed(scorer, method)):
        raise UserError(
            "the backbone has collapsed: it gives every image the same features, so there is no result. "
            "Unless the images are all alike, train in a new run.dir with a lower pretrain.lr or train.lr."
        )
    return scores


@torch.no_grad()
def _collapsed(scorer: Scorer, method: Method) -> bool:
    (pixels,) = scorer.pool.stream(
        [scorer.episodes.draw([0]).rows[:, : scorer.episodes.support : scorer.shape.shots]], once=True
    )
    images = Transform(scorer.data, pixels.device)(pixels)
    tasks = Tasks(images, torch.arange(images.shape[1], device=images.device)[None], images.shape[1])
    (features,) = method.backbone.embed_part(tasks, slice(None))
    return bool((features - features[0]).abs().max() <= COLLAPSED * features.abs().max())


def summarise(scores: Scores, scorer: Scorer, provenance: Provenance, code: str | None) -> dict[str, Any]:
    """What results.json and `evaluate` report."""
    dataset = scorer.dataset
    results = {
        "format_version": FORMAT_VERSION,
        "accuracy": float(scores.final.mean()),
        "ci95": ci95(scores.final),
        "episodes": len(scores.final),
        **scorer.shape.model_dump(),
        "split": scorer.which.split,
        **scorer.episodes.facts(scorer.count),
        "transductive": scores.transductive,
        "outside_data": provenance.outside_data,
        "data": dataset.name,
        "synthetic": dataset.synthetic,
        "data_hash": dataset.data_hash,
        "code_hash": code,
        "precision": scorer.world.precision,
        "loss": scores.loss,
        "accuracy_by_step": scores.curve(),
    }
    if scores.cosine is not None:
        gain = scores.final - scores.cosine
        results["cosine_baseline"] = {
            "accuracy": float(scores.cosine.mean()),
            "gain": float(gain.mean()),
            "gain_ci95": ci95(gain),
        }
    return results


def score_again(
    run: TrainedRun, world: World, file: EpisodeFile | None = None, save_to: Path | None = None
) -> dict[str, Any]:
    """`file` gives the episodes, and `save_to` is where to write them."""
    settings, shape, split = run.settings, run.settings.episode, run.settings.eval.split
    dataset = open_data(settings.data.path)
    listed = checked_episodes(dataset, settings.eval, shape, file)
    run = fitted(run, world)
    method, provenance, code = run.method, run.provenance, plugins_hash(settings)
    check_unseen(dataset, split, provenance)
    dataset.verify([split])
    world.say(method.describe(world.device, shape.ways, shape.ways * shape.shots))
    if method.fixed_ways not in (None, shape.ways):
        world.say(f"The method was trained for {method.fixed_ways} ways, and these tasks have {shape.ways}.")
    if code and run.code_hash not in (None, code):
        world.say("The weights were trained with other plug-in code than they are scored with.")
    if provenance.classes and dataset.data_hash != run.data_hash and not provenance.outside_data:
        provenance = Provenance(provenance.classes, f"the data set with the hash {run.data_hash[:12]}")
    scorer = Scorer(dataset, settings.eval, shape, settings.data, world, settled=True, listed=listed)
    if save_to:
        world.from_leader(lambda: write_episode_file(save_to, dataset, settings.eval, scorer.episodes))
    return summarise(final_scores(scorer, method), scorer, provenance, code)


def headline(results: dict[str, Any]) -> str:
    notes = ["transductive" if results["transductive"] else "inductive"]
    if results.get("query_dirichlet"):
        notes.append("uneven queries")
    if results["synthetic"]:
        notes.append("synthetic data")
    if results["outside_data"]:
        notes.append(f"backbone trained on outside data: {results['outside_data']}")
    score = f"{results['accuracy']:.2f}% +- {results['ci95']:.2f}"
    return (
        f"{results['ways']}-way {results['shots']}-shot accuracy: {score} "
        f"over {results['episodes']} {results['split']} episodes ({'; '.join(notes)})"
    )
