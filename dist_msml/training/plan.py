"""Works out what a run will do, and checks that it can, before anything is written."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dist_msml.core.errors import UserError
from dist_msml.core.world import World
from dist_msml.data.dataset import Dataset
from dist_msml.data.identity import class_identities, seen_classes
from dist_msml.evaluation.checks import Need, check_episodes, open_data
from dist_msml.evaluation.results import plugins_hash
from dist_msml.evaluation.runner import TaskRunner
from dist_msml.methods import Method, build_method, meta_trains, resolve
from dist_msml.models.blocks import checkpoint_blocks
from dist_msml.models.trainable import normalised_filters
from dist_msml.models.weights import weights_file
from dist_msml.runs.checkpoint import Provenance
from dist_msml.runs.folder import RunFolder
from dist_msml.settings import DeepSpeedSettings, Settings
from dist_msml.settings.identity import fingerprint
from dist_msml.settings.values import replace
from dist_msml.training.division import divide
from dist_msml.training.engines import check_engine, shards_parameters
from dist_msml.training.objectives.episodes import training_runner
from dist_msml.training.objectives.pretraining import check_objectives, pretraining_features


@dataclass(frozen=True)
class Plan:
    settings: Settings
    dataset: Dataset
    method: Method
    code_hash: str | None
    #: Whether `run.dir` was left to us.
    named_by_settings: bool = False

    @cached_property
    def classes(self) -> list[str]:
        """The identities of the base classes."""
        return class_identities(self.dataset, self.settings.data.training_splits)

    @property
    def pretrains(self) -> bool:
        return self.settings.pretrain.epochs > 0 and not self.settings.pretrain.reuse

    @property
    def has_features(self) -> bool:
        """Whether the backbone has learned something before meta-training."""
        return bool(self.pretrains or self.settings.pretrain.reuse or self.method.backbone.outside_data)

    @property
    def calibrates(self) -> bool:
        """Whether frozen statistics would otherwise be the zeros and ones of an untrained backbone."""
        backbone = self.method.backbone
        return not self.has_features and backbone.has_statistics and backbone.norm == "frozen"

    @property
    def probe_split(self) -> str | None:
        if not (self.pretrains and self.settings.pretrain.transfer_check):
            return None
        if "val" in self.settings.data.training_splits:
            return "test"  # as in the paper; nothing is chosen by it
        return "val" if "val" in self.dataset.splits else None

    def validates(self, provenance: Provenance) -> bool:
        """Whether unseen validation classes can choose a checkpoint. If not, the last is taken."""
        if "val" in self.settings.data.training_splits or "val" not in self.dataset.splits:
            return False
        return not seen_classes(self.dataset, "val", provenance.classes)

    def describe(self, world: World) -> str:
        settings, shape = self.settings, self.settings.train_episode
        sizes = ", ".join(f"{len(self.dataset.classes(split))} {split}" for split in self.dataset.splits)
        kind = " (synthetic: generated glyphs, not real handwriting)" if self.dataset.synthetic else ""
        method = self.method.describe(world.device, shape.ways, shape.ways * shape.shots)
        lines = [
            f"Run: {settings.run.dir}",
            f"Data: {self.dataset.name}{kind}; {sizes} classes",
            f"Model: {settings.model.backbone}; {method}",
            f"Ranks: {world.size} on {world.device.type}, {world.precision}, engine {settings.engine}",
        ]
        if settings.engine != "deepspeed" and settings.deepspeed != DeepSpeedSettings():
            lines.append("The deepspeed.* settings are not used without engine=deepspeed.")
        if self.pretrains and settings.pretrain.muon_lr and not normalised_filters(self.method.backbone):
            lines.append(
                "pretrain.muon_lr is used only with the built-in networks: SGD trains all of this backbone."
            )
        images = _training_images(settings, self.dataset)
        if self.pretrains and (groups := settings.pretrain.groups(images)) and groups < world.size:
            lines.append(
                f"{world.size - groups} of {world.size} ranks will be idle in pretraining, whose batch has "
                f"{groups} group(s): lower pretrain.ghost_batch, or raise pretrain.batch."
            )
        if settings.train.steps:
            runner = training_runner(self.method, settings.train, settings.data, world)
            lines += divide(runner, settings.train, shape).describe(world.size, settings.train.tasks_per_step)
        return "\n".join(lines)


def make_plan(settings: Settings, world: World) -> Plan:
    settings = resolve(settings)
    if steps_dropped := settings.train.steps > 0 and not meta_trains(settings):
        settings = replace(settings, {"train.steps": 0})
    check_engine(settings.engine, settings.deepspeed, world)
    check_objectives(settings.pretrain)
    dataset, code = open_data(settings.data.path), plugins_hash(settings)
    if (folder := Path(settings.data.path or "").expanduser()).is_dir() and not dataset.synthetic:
        settings = replace(settings, {"data.path": str(folder.absolute())})  # `evaluate` may run elsewhere
    if unnamed := not settings.run.dir:
        # Named by what it computes: the same command finds it again, and another command does not.
        tag = os.environ.get("WANDB_RUN_ID") or fingerprint(settings, dataset.data_hash, code)
        settings = replace(settings, {"run.dir": str(Path("runs") / f"{settings.name}-{tag}")})
    elif "WANDB_SWEEP_ID" in os.environ and (trial := os.environ.get("WANDB_RUN_ID")):
        settings = replace(settings, {"run.dir": str(Path(settings.run.dir) / trial)})
    _check_data(settings, dataset, world)
    method = build_method(settings, pretrained=_reads_outside_weights(settings))
    plan = Plan(settings, dataset, method, code, unnamed)
    if steps_dropped and not plan.has_features:
        name = settings.method.name
        raise UserError(
            f"{name} has nothing to meta-train, and these settings do not pretrain, so the backbone would "
            "stay random. Set pretrain.epochs, or train with another method and then give `evaluate` that "
            f"run and method.name={name}."
        )
    _check_method(plan, world)
    if plan.pretrains:
        with plan.method.backbone.pooled():
            pretraining_features(plan.method.backbone, settings.pretrain, settings.data)
    checkpoint_activations(plan.method, settings, world)
    return plan


def _reads_outside_weights(settings: Settings) -> bool:
    """A run that resumes has its weights, so it needs no network. A file that is still there is compared."""
    assert settings.run.dir
    file = weights_file(settings.model.weights)
    if settings.pretrain.reuse and file:
        raise UserError(
            "pretrain.reuse and model.weights both give the backbone's weights: "
            "set pretrain.reuse=None or model.weights=None"
        )
    if RunFolder(settings.run.dir).checkpoint.exists():
        return bool(file and file.is_file())
    return not settings.pretrain.reuse


def _training_images(settings: Settings, dataset: Dataset) -> int:
    return sum(entry.count for split in settings.data.training_splits for entry in dataset.classes(split))


def _check_data(settings: Settings, dataset: Dataset, world: World) -> None:
    training, train = settings.data.training_splits, settings.train
    needs = [Need([settings.eval.split], settings.episode)]
    if train.steps:
        if settings.train.turn_classes and dataset.rotated:
            raise UserError(
                f"the rotations of {dataset.name} are classes already, so rotating could make two classes "
                "of a task the same: set train.turn_classes=false"
            )
        keys = (f"{'train' if getattr(train, key) else 'episode'}.{key}" for key in ("ways", "queries"))
        needs.insert(0, Need(training, settings.train_episode, *keys))
        if "val" in dataset.splits and "val" not in training:
            needs.insert(1, Need(["val"], settings.episode))
    check_episodes(dataset, needs)
    dataset.verify(dataset.splits)
    pretrain = settings.pretrain
    images = _training_images(settings, dataset)
    batch = min(pretrain.batch, images)
    least = 2 if pretrain.ghost_batch else max(2, world.size) * pretrain.parts
    if pretrain.epochs and not pretrain.reuse and batch < least:
        parts = batch // max(2, world.size)
        cures = [*[f"pretrain.batch={least}"] * (images >= least), *[f"pretrain.parts={parts}"] * (parts > 0)]
        raise UserError(
            f"a pretraining batch of {batch} images in {pretrain.parts} micro-batch(es) is too small for "
            f"{world.size} rank(s): set {' or '.join(cures or ['pretrain.epochs=0'])}"
        )


def _check_method(plan: Plan, world: World) -> None:
    settings, method = plan.settings, plan.method
    for shape in (settings.train_episode, settings.episode):
        method.describe(world.device, shape.ways, shape.ways * shape.shots)
    if settings.compile == "fuse" and TaskRunner(method, settings.data, world).head is None:
        raise UserError(
            "compile=fuse needs a method that adapts the head alone: "
            "a compiled backbone can neither take each task's weights nor be differentiated twice"
        )
    if method.fixed_ways not in (None, settings.train_episode.ways):
        raise UserError(f"what this method learns fits {method.fixed_ways} ways only: set train.ways=None")
    if settings.train.steps and not any(parameter.requires_grad for parameter in method.parameters()):
        other = ", or train.backbone=all" * bool(list(method.backbone.parameters()))
        raise UserError(f"nothing would be trained: set train.steps=0{other}")


def checkpoint_activations(method: Method, settings: Settings, world: World) -> None:
    """Stage 3 always does, since the graph would otherwise keep every block's whole weights."""
    sharded = shards_parameters(settings.engine, settings.deepspeed)
    if sharded and TaskRunner(method, settings.data, world).head is None:
        raise UserError(
            "ZeRO stage 3 needs a method that leaves the backbone alone within a task. "
            f"{settings.method.name} may adapt it, and an inner loop needs whole weights: use stage 2"
        )
    if sharded and settings.compile in ("fuse", "graphs"):
        raise UserError(
            "ZeRO stage 3 gathers weights between blocks, which cannot be compiled: set compile=none"
        )
    if sharded or settings.model.activation_checkpointing:
        checkpoint_blocks(method.backbone)
