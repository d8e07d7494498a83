"""Works out what a run will do, and checks that it can, before anything is written."""

import os
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from dist_msml.core.errors import UserError
from dist_msml.core.tensor_file import load_tensors
from dist_msml.core.world import World
from dist_msml.data.dataset import Dataset, open_dataset
from dist_msml.data.identity import class_identities, seen_classes
from dist_msml.evaluation.checks import check_episodes, check_unseen
from dist_msml.methods import Method, build_method
from dist_msml.models import preprocessing
from dist_msml.models.weights import weights_file
from dist_msml.runs.checkpoint import Checkpoint, Progress, Provenance
from dist_msml.runs.folder import RunFolder, read_json
from dist_msml.settings import DeepSpeedSettings, Settings
from dist_msml.settings.recipes import fingerprint, replace
from dist_msml.training.compiling import compile_backbone
from dist_msml.training.engines.base import check_engine
from dist_msml.training.pretraining import pretraining_features


@dataclass(frozen=True)
class Plan:
    settings: Settings
    dataset: Dataset
    method: Method

    @property
    def training_splits(self) -> list[str]:
        return self.settings.data.train_on.split("+")

    @property
    def classes(self) -> list[str]:
        """The hashes of the training classes."""
        return class_identities(self.dataset, self.training_splits)

    @property
    def pretrains(self) -> bool:
        return self.settings.pretrain.epochs > 0 and not self.settings.pretrain.reuse

    @property
    def calibrates(self) -> bool:
        """Whether frozen statistics would otherwise be the zeros and ones of an untrained backbone."""
        backbone = self.method.backbone
        untrained = not (self.pretrains or self.settings.pretrain.reuse or backbone.outside_data)
        return untrained and backbone.has_statistics and backbone.norm == "frozen"

    @property
    def transfer_split(self) -> str | None:
        if not (self.pretrains and self.settings.pretrain.transfer_check):
            return None
        if "val" in self.training_splits:
            return "test"  # as in the paper; nothing is chosen by it
        return "val" if "val" in self.dataset.splits else None

    def validates(self, provenance: Provenance) -> bool:
        """Whether unseen validation classes can choose a checkpoint. If not, the last is taken."""
        if "val" in self.training_splits or "val" not in self.dataset.splits:
            return False
        return not seen_classes(self.dataset, "val", provenance.classes)

    def describe(self, world: World) -> str:
        settings, shape = self.settings, self.settings.train_episode
        sizes = ", ".join(f"{len(self.dataset.classes(split))} {split}" for split in self.dataset.splits)
        kind = " (synthetic: generated glyphs, not real handwriting)" if self.dataset.synthetic else ""
        method = self.method.describe(world.device, shape.ways, shape.ways * shape.shots)
        precision = "bf16" if world.bf16 else "fp32"
        lines = [
            f"Run: {settings.run.dir}",
            f"Data: {self.dataset.name}{kind}; {sizes} classes",
            f"Model: {settings.model.backbone}; {method}",
            f"Ranks: {world.size} on {world.device.type}, {precision}, engine {settings.engine}",
        ]
        if settings.engine != "deepspeed" and settings.deepspeed != DeepSpeedSettings():
            lines.append("The deepspeed.* settings are not used without engine=deepspeed.")
        if self.pretrains and settings.pretrain.muon_lr and not self.method.backbone.normalised_filters():
            lines.append(
                "pretrain.muon_lr is used only with conv4 or a WRN: SGD trains all of this backbone."
            )
        if (idle := world.size - settings.train.tasks_per_step) > 0:
            lines.append(
                f"{idle} of {world.size} ranks will be idle in meta-training: raise train.tasks_per_step."
            )
        return "\n".join(lines)


def open_data(settings: Settings) -> Dataset:
    if not settings.data.path:
        raise UserError("set data.path to a folder that `dist-msml prepare` made")
    return open_dataset(settings.data.path)


def make_plan(settings: Settings, world: World) -> Plan:
    check_engine(settings, world)
    dataset = open_data(settings)
    settings = replace(settings, preprocessing(settings))
    if (folder := Path(settings.data.path or "").expanduser()).is_dir() and not dataset.synthetic:
        settings = replace(settings, {"data.path": str(folder.absolute())})  # `evaluate` may run elsewhere
    if not settings.run.dir:
        # Named by what it computes: the same command finds it again, and another command does not.
        name = f"{settings.name}-{os.environ.get('WANDB_RUN_ID') or fingerprint(settings, dataset.data_hash)}"
        settings = replace(settings, {"run.dir": str(Path("runs") / name)})
    elif "WANDB_SWEEP_ID" in os.environ and (trial := os.environ.get("WANDB_RUN_ID")):
        settings = replace(settings, {"run.dir": str(Path(settings.run.dir) / trial)})
    _check_data(settings, dataset, world)
    plan = Plan(settings, dataset, build_method(settings, pretrained=_reads_outside_weights(settings)))
    _check_method(plan, world)
    if plan.pretrains:
        pretraining_features(plan.method.backbone, settings)  # refuses a size that the backbone cannot take
    compile_backbone(plan.method, settings)
    return plan


def _reads_outside_weights(settings: Settings) -> bool:
    """A run that resumes has its weights, so it needs no network. A file that is still there is compared."""
    assert settings.run.dir
    file = weights_file(settings.model.weights)
    if settings.pretrain.reuse and file:
        raise UserError("pretrain.reuse and model.weights both give the backbone's weights: unset one")
    if RunFolder(settings.run.dir).checkpoint.exists():
        return bool(file and file.is_file())
    return not settings.pretrain.reuse


def starting_point(plan: Plan, folder: RunFolder) -> Checkpoint:
    """The folder's checkpoint, or the state before a run's first step."""
    dataset, backbone = plan.dataset, plan.method.backbone
    if folder.results.exists():
        _check_same_data(folder, read_json(folder.results)["data_hash"], dataset)
    if folder.checkpoint.exists():
        checkpoint = Checkpoint.load(folder.checkpoint)
        _check_same_data(folder, checkpoint.progress.data_hash, dataset)
        file, origin = weights_file(plan.settings.model.weights), checkpoint.progress.provenance.outside_data
        if file and file.is_file() and origin != backbone.outside_data:
            raise UserError(
                f"{folder.path} holds a run from other weights: model.weights was {origin} there, "
                f"and is {backbone.outside_data} here. Choose another run.dir."
            )
        return checkpoint
    weights: dict[str, Tensor] = {}
    seen = sorted({*backbone.seen_classes, *(plan.classes if plan.pretrains else [])})
    provenance = Provenance(seen, backbone.outside_data)
    if plan.settings.pretrain.reuse:
        weights, provenance = _reused_backbone(plan, RunFolder(plan.settings.pretrain.reuse))
    if plan.settings.pretrain.reuse or backbone.seen_classes:
        check_unseen(dataset, plan.settings.eval.split, provenance)
    return Checkpoint(Progress(dataset.data_hash, provenance), weights)


def _check_same_data(folder: RunFolder, data_hash: str, dataset: Dataset) -> None:
    if data_hash != dataset.data_hash:
        raise UserError(
            f"{folder.path} holds a run on other data: data.path had the hash "
            f"{data_hash[:12]} there, and has {dataset.data_hash[:12]} here. Choose another run.dir."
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
    elsewhere = None if facts["data_hash"] == plan.dataset.data_hash else f"pretrained in {source.path}"
    return weights, Provenance(facts["classes"], facts["outside_data"] or elsewhere)


def _check_data(settings: Settings, dataset: Dataset, world: World) -> None:
    training = settings.data.train_on.split("+")
    if settings.train.steps:
        if settings.train.turn_classes and dataset.rotated:
            raise UserError(
                f"the rotations of {dataset.name} are classes already, so turning could make two classes "
                "of a task the same: set train.turn_classes=false"
            )
        check_episodes(dataset, training, settings.train_episode)
        if "val" in dataset.splits and "val" not in training:
            check_episodes(dataset, ["val"], settings.episode)
    check_episodes(dataset, [settings.eval.split], settings.episode)
    dataset.verify(dataset.splits)
    pretrain = settings.pretrain
    batch = min(pretrain.batch, sum(entry.count for split in training for entry in dataset.classes(split)))
    if pretrain.epochs and not pretrain.reuse and batch // pretrain.parts < max(2, world.size):
        raise UserError(
            f"a pretraining batch of {batch} images in {pretrain.parts} part(s) is too small for "
            f"{world.size} rank(s): raise pretrain.batch, or lower pretrain.parts"
        )


def _check_method(plan: Plan, world: World) -> None:
    settings, method = plan.settings, plan.method
    for shape in (settings.train_episode, settings.episode):
        method.describe(world.device, shape.ways, shape.ways * shape.shots)
    if method.fixed_ways not in (None, settings.train_episode.ways):
        raise UserError(
            "a learned head has one number of ways: unset train.ways, or set method.head_start=class_means"
        )
    if settings.train.steps and not any(parameter.requires_grad for parameter in method.parameters()):
        raise UserError("nothing would be trained: set train.steps=0, or train.backbone=subset")
