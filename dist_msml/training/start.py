"""The state that a job starts from: its folder's checkpoint, another run's backbone, or nothing."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from dist_msml.core.errors import UserError
from dist_msml.core.files import file_hash
from dist_msml.core.plugins import code_hash
from dist_msml.core.tensor_file import load_tensors
from dist_msml.evaluation.checks import check_unseen
from dist_msml.models.weights import weights_file
from dist_msml.runs.checkpoint import Checkpoint, Progress, Provenance
from dist_msml.runs.folder import RunFolder, read_json
from dist_msml.settings import DataSettings
from dist_msml.training.extension import START_ANEW, adopt_shorter_run, extended
from dist_msml.training.plan import Plan

#: What a run depends on beside its settings. A result must not be passed off for others of these.
INPUTS = {
    "data_hash": "on other data: data.path",
    "code_hash": "of other code: the plug-in's source",
    "reused_hash": "from another backbone: that of pretrain.reuse",
}


def starting_point(plan: Plan, folder: RunFolder) -> Checkpoint:
    settings, backbone = plan.settings, plan.method.backbone
    source = RunFolder(settings.pretrain.reuse) if settings.pretrain.reuse else None
    file = weights_file(settings.model.weights)
    progress = Progress(plan.dataset.data_hash, Provenance(), code_hash=plan.code_hash)
    if source and source.pretrained.is_file():  # a run that resumes has its weights
        progress.reused_hash = file_hash(source.pretrained)
    if plan.named_by_settings and not folder.config.exists():
        adopt_shorter_run(plan, folder, progress.reused_hash)
    if folder.results.exists():
        _check_inputs(folder, read_json(folder.results), progress)
    if folder.checkpoint.exists():
        checkpoint = Checkpoint.load(folder.checkpoint)
        _check_inputs(folder, asdict(checkpoint.progress), progress)
        checkpoint.progress.code_hash = plan.code_hash
        origin = checkpoint.progress.provenance.outside_data
        if file and file.is_file() and origin != backbone.outside_data:
            raise UserError(
                f"{folder.path} holds a run from other weights: model.weights was {origin} there, "
                f"and is {backbone.outside_data} here. Choose another run.dir."
            )
        return extended(plan, folder, checkpoint)
    if folder.results.exists() and (changed := folder.changes(settings)):
        raise folder.refusal(changed, f"It cannot go on without its {folder.checkpoint.name}. {START_ANEW}")
    weights: dict[str, Tensor] = {}
    seen = sorted({*backbone.seen_classes, *(plan.classes if plan.pretrains else [])})
    progress.provenance = Provenance(seen, backbone.outside_data)
    if source:
        weights, progress.provenance = _reused_backbone(plan, source)
    elif file and backbone.seen_classes and not plan.pretrains:
        _check_preprocessing(RunFolder(file.parent), settings.data, ["mean", "std"])
    # `prepare` keeps the splits apart, but with format version 1 it did not compare their pictures.
    own = plan.classes if settings.train.steps or plan.method.fits_base_classes else []
    check_unseen(plan.dataset, settings.eval.split, Provenance([*progress.provenance.classes, *own]))
    return Checkpoint(progress, weights)


def _check_inputs(folder: RunFolder, recorded: dict[str, Any], progress: Progress) -> None:
    for key, what in INPUTS.items():
        there, here = recorded.get(key), getattr(progress, key)
        if there and here and there != here:
            scorable = key == "code_hash" and folder.results.exists()
            scoring = " `dist-msml evaluate` scores its weights with the present code." * scorable
            raise UserError(
                f"{folder.path} holds a run {what} had the hash {there[:12]} there, "
                f"and has {here[:12]} here. Choose another run.dir.{scoring}"
            )


def _reused_backbone(plan: Plan, source: RunFolder) -> tuple[dict[str, Tensor], Provenance]:
    if not source.pretrained.is_file():
        raise UserError(f"pretrain.reuse: there is no {source.pretrained}; name a run that has pretrained")
    weights, facts = load_tensors(source.pretrained)
    ours = plan.method.backbone.state_dict(prefix="backbone.")
    if {name: value.shape for name, value in weights.items()} != {name: v.shape for name, v in ours.items()}:
        raise UserError(
            f"pretrain.reuse: the backbone in {source.path} is not this {plan.settings.model.backbone}"
        )
    if facts.get("code_hash") not in (None, code_hash([plan.settings.model.backbone])):
        raise UserError(
            f"pretrain.reuse: the backbone in {source.path} was trained with other code than "
            f"{plan.settings.model.backbone} has now. Restore that code, or set pretrain.reuse=None."
        )
    _check_preprocessing(source, plan.settings.data, ["size", "resize", "interpolation", "mean", "std"])
    elsewhere = None if facts["data_hash"] == plan.dataset.data_hash else f"pretrained in {source.path}"
    return weights, Provenance(facts["classes"], facts["outside_data"] or elsewhere)


def _check_preprocessing(source: RunFolder, data: DataSettings, keys: Sequence[str]) -> None:
    """Weights fit images of any size and brightness, and are much worse on those that they did not meet."""
    if not source.has_settings():  # the weights have been copied out of their run
        return
    theirs = source.settings().data
    if wrong := [
        f"data.{key}={getattr(theirs, key)}".replace(" ", "")
        for key in keys
        if getattr(theirs, key) != getattr(data, key)
    ]:
        raise UserError(
            f"the backbone in {source.path} was trained on other preprocessing. Add {shlex.join(wrong)}"
        )
