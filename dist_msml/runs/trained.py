"""Opens a finished run, perhaps with other settings or another method."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dist_msml.core.errors import UserError
from dist_msml.core.tensor_file import load_tensors
from dist_msml.methods import Method, build_method, build_on, resolve
from dist_msml.runs.checkpoint import Provenance
from dist_msml.runs.folder import RunFolder, read_json
from dist_msml.runs.migration import upgraded_names
from dist_msml.settings import Settings
from dist_msml.settings.identity import differences, same_method
from dist_msml.settings.recipes import overridden
from dist_msml.settings.values import Values, replace

# Changing these could not alter a finished run, and accepting them would suggest that it did.
TRAINING_ONLY = ("pretrain.", "train.", "data.train_on", "model.dropout", "model.weights", "eval.val_")


@dataclass(frozen=True)
class TrainedRun:
    settings: Settings
    method: Method
    provenance: Provenance
    #: What it was trained with.
    data_path: str | None
    data_hash: str
    code_hash: str | None
    #: Whether the method has yet to be fitted on the base classes: see `evaluation.fitting`.
    unfitted: bool
    #: Whether only the backbone is the run's, since it was trained with another method.
    other_method: bool


def portable(values: Values) -> Values:
    """Without the choice of kernels, which was made for another machine."""
    return {key: value for key, value in values.items() if key != "method.backend"}


def load_trained(path: str | Path, overrides: Sequence[str] = ()) -> TrainedRun:
    """The run's chosen weights, on the CPU, in a method built with its settings and these overrides."""
    folder = RunFolder(path)
    folder.require_finished()
    stored = portable(folder.values())
    original, settings = overridden(stored), resolve(overridden(stored, overrides))
    if same := same_method(original.method.name, settings.method.name):
        original = resolve(replace(original, {"method.name": settings.method.name}))
    changed = {key: value for key, (_, value) in differences(original, settings).items()}
    if "seed" in changed:
        raise UserError("seed: only training uses this; eval.seed chooses other episodes")
    _refuse_idle(key for key in changed if key.startswith(TRAINING_ONLY))
    # A learned head has the ways that it was trained with.
    method = build_method(settings.model_copy(update={"episode": original.episode}), pretrained=False)
    _refuse_idle(key for key in changed if key.removeprefix("method.") in method.training_keys)
    weights, facts = load_tensors(folder.model)
    weights, fresh = upgraded_names(weights, method), method.state_dict()
    if not same:
        weights = fresh | {name: value for name, value in weights.items() if name.startswith("backbone.")}
    elif own := {key: value for key, value in changed.items() if key.startswith("method.")}:
        weights = method.feature_transforms.state_dict(prefix="feature_transforms.") | weights
        weights = {name: fresh[name] for name in method.usable_untrained if name in fresh} | weights
        weights |= {name: fresh[name] for name in _following_settings(method, original, own)}
    if misfits := [name for name in fresh if name not in weights or weights[name].shape != fresh[name].shape]:
        raise UserError(
            f"the weights in {folder.model} do not fit {', '.join(changed) or 'this code'}: {misfits[0]}"
        )
    variances = [value for name, value in weights.items() if name.endswith("running_var")]
    if changed.get("model.norm") == "frozen" and variances and all(value.eq(1).all() for value in variances):
        raise UserError(
            f"the run in {folder.path} kept no running statistics, which model.norm=frozen needs. "
            "Train a run with that setting."
        )
    method.load_state_dict({name: weights[name] for name in fresh})
    results = read_json(folder.results)
    return TrainedRun(
        settings,
        method,
        Provenance(**facts),
        original.data.path,
        results["data_hash"],
        results.get("code_hash"),
        unfitted=method.fit_depends_on(changed) if same else method.fits_base_classes,
        other_method=not same,
    )


def own_parameters(method: Method) -> dict[str, Tensor]:
    named = method.named_parameters()
    return {name: p for name, p in named if p.requires_grad and not name.startswith("backbone.")}


def require_start(run: TrainedRun) -> None:
    """Weights that start at random say nothing of a method, as a fixed start does."""
    settings, own = run.settings, own_parameters(run.method)
    if not own:
        return
    other = own_parameters(build_method(settings.model_copy(update={"seed": settings.seed ^ 1}), False))
    if any(not value.equal(other[name]) for name, value in own.items()):
        raise UserError(
            "the method's own weights are random until it is meta-trained. "
            f"Train a run with method.name={settings.method.name}, and use that."
        )


def _following_settings(method: Method, original: Settings, changed: Values) -> set[str]:
    """The tensors that the method does not learn, and so takes from its settings.

    A key that only says where a learned tensor starts is refused.
    """
    backbone = copy.deepcopy(method.backbone)

    def start(settings: Settings) -> dict[str, Tensor]:
        with torch.random.fork_rng(devices=[]):
            return build_on(backbone, settings).state_dict()

    own = {name: p for name, p in method.named_parameters() if not name.startswith("backbone.")}
    learned, moved = {name for name, p in own.items() if p.requires_grad}, dict[str, set[str]]()
    for key, value in changed.items():
        with suppress(UserError):  # some keys can only change together
            before, after = start(original), start(replace(original, {key: value}))
            moved[key] = {name for name in before.keys() & after if not before[name].equal(after[name])}
    _refuse_idle(key for key, names in moved.items() if names & learned)
    return set(own).union(*moved.values()).intersection(method.state_dict()) - learned


def _refuse_idle(keys: Iterable[str]) -> None:
    if named := ", ".join(keys):
        raise UserError(f"{named}: only training uses this, and the run has finished")
