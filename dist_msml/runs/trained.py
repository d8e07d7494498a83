"""Opens a finished run, and scores it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_msml.core.errors import UserError
from dist_msml.core.tensor_file import load_tensors
from dist_msml.core.world import World
from dist_msml.evaluation.checks import check_episodes, check_unseen
from dist_msml.evaluation.results import summarise
from dist_msml.evaluation.scoring import Scorer
from dist_msml.methods import Method, build_method
from dist_msml.runs.checkpoint import Provenance
from dist_msml.runs.folder import RunFolder, read_json
from dist_msml.settings import Settings
from dist_msml.settings.recipes import differences
from dist_msml.training.plan import open_data

# Changing these could not alter a finished run, and accepting them would suggest that it did.
TRAINING_ONLY = ("pretrain.", "train.", "data.train_on", "model.dropout", "model.weights", "eval.val_")


@dataclass(frozen=True)
class TrainedRun:
    settings: Settings
    method: Method
    provenance: Provenance
    data_hash: str


def load_trained(path: str | Path, overrides: Sequence[str] = ()) -> TrainedRun:
    """The run's chosen weights, on the CPU, in a method built with its settings and these overrides."""
    folder = RunFolder(path)
    folder.require_finished()
    original, settings = folder.settings(), folder.settings(overrides)
    changed = differences(original, settings)
    _check_effective(original, settings, changed)
    weights, facts = load_tensors(folder.model)
    # A learned head has the ways that it was trained with.
    method = build_method(settings.model_copy(update={"episode": original.episode}), pretrained=False)
    fresh = method.state_dict()
    # A user's method is the same one after its file has moved.
    if len({each.method.name.rpartition(":")[2] for each in (original, settings)}) > 1:
        weights = fresh | {name: value for name, value in weights.items() if name.startswith("backbone.")}
    elif any(key.startswith("method.") and key != "method.name" for key in changed):
        # What the method never learned follows the settings.
        own = method.named_parameters(recurse=False)
        weights |= {name: fresh[name] for name, parameter in own if not parameter.requires_grad}
    if misfits := [name for name in fresh if name not in weights or weights[name].shape != fresh[name].shape]:
        raise UserError(
            f"the weights in {folder.model} do not fit {', '.join(changed) or 'this code'}: {misfits[0]}"
        )
    method.load_state_dict({name: weights[name] for name in fresh})
    return TrainedRun(settings, method, Provenance(**facts), read_json(folder.results)["data_hash"])


def _check_effective(original: Settings, settings: Settings, changed: dict[str, tuple[Any, Any]]) -> None:
    if "seed" in changed:
        raise UserError("seed: only training uses this; eval.seed chooses other episodes")
    # These are only where a learned value started.
    optional = ("method.feature_length", "method.feature_power")
    starts = [key for key in optional if None not in changed.get(key, [None])]
    if original.method.learn_step_size and settings.method.learn_step_size:
        starts += ["method.step_size", "method.step_schedule"]
    if idle := [key for key in changed if key.startswith((*TRAINING_ONLY, *starts))]:
        raise UserError(f"{', '.join(idle)}: only training uses this, and the run has finished")


def score_again(run: TrainedRun, world: World) -> dict[str, Any]:
    settings, method, provenance = run.settings, run.method.to(world.device), run.provenance
    split, shape = settings.eval.split, settings.episode
    dataset = open_data(settings)
    check_episodes(dataset, [split], shape)
    check_unseen(dataset, split, provenance)
    dataset.verify([split])
    world.say(method.describe(world.device, shape.ways, shape.ways * shape.shots))
    if method.fixed_ways not in (None, shape.ways):
        world.say(f"The learned head has {method.fixed_ways} ways; these tasks start from their class means.")
    if provenance.classes and dataset.data_hash != run.data_hash and not provenance.outside_data:
        provenance = Provenance(provenance.classes, f"the data set with the hash {run.data_hash[:12]}")
    scores = Scorer(dataset, split, settings.eval.episodes, settings, world).score(method)
    return summarise(scores, method, dataset, settings, provenance)
