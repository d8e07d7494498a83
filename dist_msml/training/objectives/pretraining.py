"""Pretraining: batches of images from all the base classes, under the losses in `pretrain.objectives`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import tee

import numpy as np
import torch
from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.core.streams import Stream, choose, uniforms
from dist_msml.core.world import World
from dist_msml.data.augment import DRAWS, Transform, dropout_keys
from dist_msml.data.pool import Pool, to_device
from dist_msml.methods.base import fastest_update
from dist_msml.models.backbone import Backbone
from dist_msml.models.ghost_norm import RunningStatistics
from dist_msml.models.layers import Pass, TaskNorm
from dist_msml.models.measuring import measure
from dist_msml.models.statistics import fold_biases
from dist_msml.models.trainable import choose_trainable, normalised_filters
from dist_msml.settings import DataSettings, PretrainSettings
from dist_msml.training.engines.base import MicroBatch, PureMicroBatch, Update, parameters_of
from dist_msml.training.muon import Muon
from dist_msml.training.objectives import OBJECTIVES
from dist_msml.training.objectives.base import Batch
from dist_msml.training.phase import Phase, scheduled

CALIBRATION_IMAGES = 128
# The activations of a pass on a CPU. In bf16 they should stay in the caches. In float32 arithmetic takes
# most of the time, and Winograd's convolution saves much of it only on many images at once.
CPU_PASS_BYTES = {"bf16": 32 << 20, "fp32": 512 << 20}


class Pretraining(Phase):
    """With `pretrain.ghost_batch`, a batch is cut into groups, and each rank takes whole groups.

    Without, it is cut into `pretrain.parts` micro-batches, each shared by all ranks, statistics included.
    """

    def __init__(
        self,
        backbone: Backbone,
        pool: Pool,
        settings: PretrainSettings,
        data: DataSettings,
        seed: int,
        world: World,
    ) -> None:
        self.backbone, self.pool, self.settings, self.seed, self.world = backbone, pool, settings, seed, world
        self.batch = min(settings.batch, len(pool))
        self.groups = settings.groups(len(pool))
        self.epoch_steps = len(pool) // self.batch
        self.steps = settings.epochs * self.epoch_steps
        self.consumes = ("images", self.batch)
        self.fusable, self.images = backbone, self.batch * settings.scale**2
        self.cures = [
            "a lower pretrain.lr",
            *["a lower pretrain.muon_lr"] * bool(settings.muon_lr),
            "more pretrain.warmup",
        ]
        self.labels = np.repeat(np.arange(len(pool.counts)), pool.counts)
        self.transform = Transform(data, world.device, settings.augment, settings.side(data))
        features = pretraining_features(backbone, settings, data)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed + 1)
            self.objectives = {
                name: OBJECTIVES[name](features, len(pool.counts), settings).to(world.device)
                for name, weight in settings.objectives.items()
                if weight
            }
        self.names = ["loss", *(name for objective in self.objectives.values() for name in objective.metrics)]
        choose_trainable(backbone, "all")
        fold_biases(backbone)
        model = nn.ModuleDict({"backbone": backbone, **self.objectives})
        filters = normalised_filters(backbone)
        muon = Muon(filters, settings.muon_lr, world) if settings.muon_lr and filters else None
        taken = set(parameters_of(muon))
        optimizer = torch.optim.SGD(
            [
                parameter
                for parameter in model.parameters()
                if parameter.requires_grad and parameter not in taken
            ],
            settings.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=True,
            **fastest_update(world.device),
        )
        self.update = Update(model, optimizer, muon, len(self.names), overlap=bool(self.groups))
        norms = [layer for layer in backbone.modules() if isinstance(layer, TaskNorm)]
        if self.groups and norms:
            self.update = replace(self.update, settle=RunningStatistics(norms, Pass.momentum, world.sum).move)

    def learning_rate_factor(self, step: int) -> float:
        return scheduled(self.settings, step, self.steps, self.epoch_steps)

    def name_metrics(self, metrics: list[float]) -> dict[str, float]:
        return dict(zip(self.names, [metrics[0], *(100 * share for share in metrics[1:])], strict=True))

    def batches(self, start: int) -> Iterator[list[MicroBatch]]:
        passes = self._passes()
        mine = np.array([place for groups in passes for group in groups for place in group], dtype=int)
        if not passes:
            yield from ([] for _ in range(start, self.steps))
            return
        sizes = [tuple(map(len, groups)) for groups in passes]
        cuts = np.cumsum([0, *map(sum, sizes)])
        wanted, again = tee(rows[mine] for rows in self._rows(start))
        for step, (images, rows) in enumerate(zip(self.pool.stream(wanted), again, strict=True), start):
            draws = uniforms(self.seed, Stream.PRETRAIN_NOISE, [step], self.batch, DRAWS)[0, mine]
            noise, labels = self.transform.noise(draws), to_device(self.labels[rows], self.world.device)
            slices = map(slice, cuts[:-1], cuts[1:])
            yield [
                PureMicroBatch(self._metrics, images[at], labels[at], noise[at], groups=groups)
                for at, groups in zip(slices, sizes, strict=True)
            ]

    def _passes(self) -> list[list[range]]:
        """For each of this rank's micro-batches, the places in the batch of each of its groups."""
        count, world = self.settings.parts, self.world
        if not self.groups:
            return [[world.share(range(first, self.batch, count))] for first in range(count)]
        mine = [range(group, self.batch, self.groups) for group in world.share(range(self.groups))]
        room = CPU_PASS_BYTES[world.precision] if world.device.type == "cpu" else world.work_bytes
        count = max(count, -(-sum(map(len, mine)) * self.backbone.activation_bytes // room))
        return [mine[first::count] for first in range(min(count, len(mine)))]

    def _rows(self, start: int) -> Iterator[np.ndarray]:
        for epoch in range(start // self.epoch_steps, self.settings.epochs):
            order = uniforms(self.seed, Stream.PRETRAIN_ORDER, [epoch], len(self.pool))[0].argsort()
            batches = order[: self.epoch_steps * self.batch].reshape(self.epoch_steps, self.batch)
            yield from batches[max(0, start - epoch * self.epoch_steps) :]

    def _metrics(self, pixels: Tensor, labels: Tensor, noise: Tensor, groups: tuple[int, ...]) -> Tensor:
        world, weights = self.world, self.settings.objectives
        how = Pass("batch", keys=dropout_keys(noise))
        if self.groups:
            how = replace(how, groups=groups)
        elif world.size > 1:
            how = replace(how, sum_ranks=world.sum)
        images, embed = self.transform(pixels, noise), partial(self.backbone, how=how)
        batch = Batch(images, labels, embed(images), embed)
        sums = {name: objective(batch) for name, objective in self.objectives.items()}
        loss = torch.stack([weights[name] * values[:1] for name, values in sums.items()]).sum(0)
        return torch.cat([loss, *(values[1:] for values in sums.values())]) / self.batch


def check_objectives(settings: PretrainSettings) -> None:
    weights = settings.objectives
    if unknown := [name for name in weights if name not in OBJECTIVES]:
        raise UserError(f"pretrain.objectives.{unknown[0]} is none of {', '.join(OBJECTIVES)}")
    if settings.epochs and not settings.reuse and not any(weights.values()):
        raise UserError(
            "every weight under pretrain.objectives is 0: to skip pretraining, set pretrain.epochs=0"
        )


def pretraining_features(backbone: Backbone, settings: PretrainSettings, data: DataSettings) -> int:
    """A backbone that flattens its last map gives fewer for smaller images."""
    if (side := settings.side(data)) == data.size:
        return backbone.features
    return measure(backbone, (data.channels, side, side), "set pretrain.scale=1").features


@torch.no_grad()
def calibrate(backbone: Backbone, pool: Pool, data: DataSettings, seed: int) -> None:
    """Give an untrained backbone the statistics of a batch, so that freezing them makes sense."""
    draws = uniforms(seed, Stream.CALIBRATION, [0], min(CALIBRATION_IMAGES, len(pool)))[0]
    (images,) = pool.stream([choose(draws, len(pool))], once=True)
    backbone(Transform(data, images.device)(images), Pass("batch", momentum=1.0))
