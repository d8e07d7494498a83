"""What results.json and `evaluate` report."""

from typing import Any

from dist_msml.data.dataset import Dataset
from dist_msml.evaluation.interval import ci95
from dist_msml.evaluation.scoring import Scores
from dist_msml.methods import Method
from dist_msml.runs.checkpoint import Provenance
from dist_msml.settings import Settings


def summarise(
    scores: Scores, method: Method, dataset: Dataset, settings: Settings, provenance: Provenance
) -> dict[str, Any]:
    results = {
        "format_version": settings.format_version,
        "accuracy": float(scores.final.mean()),
        "ci95": ci95(scores.final),
        "episodes": len(scores.final),
        "ways": settings.episode.ways,
        "shots": settings.episode.shots,
        "queries": settings.episode.queries,
        "split": settings.eval.split,
        "episode_seed": settings.eval.seed,
        "transductive": method.backbone.transductive,
        "outside_data": provenance.outside_data,
        "data": dataset.name,
        "synthetic": dataset.synthetic,
        "data_hash": dataset.data_hash,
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


def headline(results: dict[str, Any]) -> str:
    notes = ["transductive" if results["transductive"] else "inductive"]
    if results["synthetic"]:
        notes.append("synthetic data")
    if results["outside_data"]:
        notes.append(f"backbone trained on outside data: {results['outside_data']}")
    score = f"{results['accuracy']:.2f}% +- {results['ci95']:.2f}"
    return (
        f"{results['ways']}-way {results['shots']}-shot accuracy: {score} "
        f"over {results['episodes']} {results['split']} episodes ({'; '.join(notes)})"
    )
