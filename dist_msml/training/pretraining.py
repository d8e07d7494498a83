"""Pretraining: the backbone learns to tell all the training classes apart."""

from collections.abc import Iterator
from functools import partial
from itertools import tee

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_msml.core.world import World
from dist_msml.data.augment import DRAWS, Transform, dropout_keys
from dist_msml.data.episodes import Stream, choose, uniforms
from dist_msml.data.pool import Pool, to_device
from dist_msml.models.backbone import Backbone
from dist_msml.models.layers import Pass
from dist_msml.settings import Settings
from dist_msml.training.engines.base import Part, Update, parameters_of
from dist_msml.training.loop import Phase, scheduled
from dist_msml.training.muon import Muon

CALIBRATION_IMAGES = 128
SHARPNESS = 10.0


class CosineLayer(nn.Linear):
    """Scores a class by angle alone, as a few-shot head does."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return SHARPNESS * F.linear(F.normalize(features), F.normalize(self.weight))


class Pretraining(Phase):
    """Each batch is cut into `pretrain.parts`, and each part is shared by all ranks, statistics included."""

    def __init__(self, backbone: Backbone, pool: Pool, settings: Settings, world: World) -> None:
        self.backbone, self.pool, self.world = backbone, pool, world
        self.seed, self.settings = settings.seed, settings.pretrain
        pretrain = settings.pretrain
        self.batch = min(pretrain.batch, len(pool))
        self.epoch_steps = len(pool) // self.batch
        self.steps = pretrain.epochs * self.epoch_steps
        self.consumes = ("images", self.batch)
        self.labels = np.repeat(np.arange(len(pool.counts)), pool.counts)
        self.transform = Transform(settings.data, world.device, pretrain.augment, settings.pretrain_size)
        features = pretraining_features(backbone, settings)
        self.classifier = self._classifier(features, len(pool.counts)).to(world.device)
        backbone.choose_trainable("all")
        backbone.fold_biases()
        model = nn.ModuleDict({"backbone": backbone, "classifier": self.classifier})
        filters = backbone.normalised_filters()
        muon = Muon(filters, pretrain.muon_lr) if pretrain.muon_lr and filters else None
        taken = set(parameters_of(muon))
        optimizer = torch.optim.SGD(
            [parameter for parameter in model.parameters() if parameter not in taken],
            pretrain.lr,
            momentum=pretrain.momentum,
            weight_decay=pretrain.weight_decay,
            nesterov=True,
            foreach=True,
        )
        self.update = Update(model, optimizer, muon, figures=2)

    def rate_factor(self, step: int) -> float:
        return scheduled(self.settings, step, self.steps, self.epoch_steps)

    def name_figures(self, figures: list[float]) -> dict[str, float]:
        return {"loss": figures[0], "accuracy": 100 * figures[1]}

    def batches(self, start: int) -> Iterator[list[Part]]:
        count = self.settings.parts
        shares = [self.world.share(range(part, self.batch, count)) for part in range(count)]
        mine = np.concatenate(shares)
        cuts = np.cumsum([0, *map(len, shares)])
        wanted, again = tee(rows[mine] for rows in self._rows(start))
        for step, (images, rows) in enumerate(zip(self.pool.stream(wanted), again, strict=True), start):
            draws = uniforms(self.seed, Stream.PRETRAIN_NOISE, [step], self.batch, DRAWS)[0, mine]
            parts = map(slice, cuts[:-1], cuts[1:])
            yield [
                partial(self._figures, images[part], self.labels[rows[part]], draws[part]) for part in parts
            ]

    def _rows(self, start: int) -> Iterator[np.ndarray]:
        for epoch in range(start // self.epoch_steps, self.settings.epochs):
            order = uniforms(self.seed, Stream.PRETRAIN_ORDER, [epoch], len(self.pool))[0].argsort()
            batches = order[: self.epoch_steps * self.batch].reshape(self.epoch_steps, self.batch)
            yield from batches[max(0, start - epoch * self.epoch_steps) :]

    def _figures(self, images: Tensor, classes: np.ndarray, draws: np.ndarray) -> Tensor:
        world = self.world
        labels = to_device(classes, world.device)
        how = Pass(
            "batch", keys=dropout_keys(draws, world.device), sum_ranks=world.sum if world.size > 1 else None
        )
        logits = self.classifier(self.backbone(self.transform(images, draws), how)).float()
        loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=self.settings.label_smoothing)
        return torch.stack([loss, (logits.argmax(1) == labels).sum()]) / self.batch

    def _classifier(self, features: int, classes: int) -> nn.Module:
        hidden = self.settings.hidden
        last = CosineLayer if self.settings.classifier == "cosine" else nn.Linear
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed + 1)
            if hidden:
                return nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), last(hidden, classes))
            return last(features, classes)


def pretraining_features(backbone: Backbone, settings: Settings) -> int:
    """A backbone that flattens its last map gives fewer for smaller images."""
    if settings.pretrain_size == settings.data.size:
        return backbone.features
    return backbone.count_features(settings.pretrain_size, "set pretrain.scale=1")


@torch.no_grad()
def calibrate(backbone: Backbone, pool: Pool, settings: Settings, world: World) -> None:
    """Give an untrained backbone the statistics of a batch, so that freezing them makes sense."""
    draws = uniforms(settings.seed, Stream.CALIBRATION, [0], min(CALIBRATION_IMAGES, len(pool)))[0]
    (images,) = pool.stream([choose(draws, len(pool))], once=True)
    backbone(Transform(settings.data, world.device)(images), Pass("batch", momentum=1.0))
