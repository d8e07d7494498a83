"""The one way to run tasks through a method, on features or on images."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dist_msml.core.world import World
from dist_msml.data.augment import PLAIN, Transform, dropout_keys
from dist_msml.data.pool import Pool
from dist_msml.data.tasks import Tasks
from dist_msml.evaluation.features import FeatureBank
from dist_msml.methods.base import Adapted, FeatureMethod, Losses, Method
from dist_msml.models.layers import Pass
from dist_msml.settings import AugmentSettings, DataSettings
from msml_kernels.backends import no_autocast


class TaskRunner:
    """Its inputs are features [..., d] where an image needs embedding only once, and else pool rows.

    With `changing`, augmentation, dropout or training give an image other features each time.
    """

    def __init__(
        self,
        method: Method,
        data: DataSettings,
        world: World,
        augment: AugmentSettings = PLAIN,
        changing: bool = False,
    ) -> None:
        self.method, self.data, self.world = method, data, world
        self.transform = Transform(data, world.device, augment)
        #: The method, if it leaves the backbone alone within a task.
        self.head = method if isinstance(method, FeatureMethod) else None
        self.on_features = self.head is not None and method.backbone.task_independent and not changing

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """pool rows [images, ...] -> inputs"""
        return self.embed(pixels, Pass()) if self.on_features else pixels

    def can_deal(self, images: int) -> bool:
        """Whether the images of tasks of this size can be embedded apart from their heads, on all ranks."""
        kind = type(self.method)
        plain = kind.forward is FeatureMethod.forward and kind.losses is FeatureMethod.losses
        return plain and not self.on_features and images >= self.world.size

    def embed(self, pixels: Tensor, how: Pass, noise: Tensor | None = None) -> Tensor:
        """pool rows [images, ...], noise [images, DRAWS] -> features"""
        how = replace(how, keys=None if noise is None else dropout_keys(noise))
        with self.world.autocast():
            features: Tensor = self.method.backbone(self.transform(pixels, noise), how)
        return features

    def source(
        self, pool: Pool, wanted: Iterable[np.ndarray], check_stop: Callable[[], None], keep: bool = True
    ) -> Pool | FeatureBank:
        """What streams the inputs of the `wanted` rows. Every rank calls this."""
        if self.on_features:
            return FeatureBank(self.method.backbone, pool, wanted, self.data, self.world, check_stop, keep)
        return pool

    def __call__(self, inputs: Tensor, labels: Tensor, ways: int, stages: Sequence[int]) -> Tensor:
        """inputs [tasks, s + q, ...], labels [tasks, s] -> float32 logits [len(stages), tasks, q, ways]"""
        if self.on_features:
            return self.classify(inputs, labels, ways, stages)
        with self.world.autocast():
            logits: Tensor = self.method(Tasks(self.transform(inputs), labels, ways), stages)
        return logits.float()

    def classify(self, features: Tensor, labels: Tensor, ways: int, stages: Sequence[int]) -> Tensor:
        """features [tasks, s + q, d]"""
        assert self.head is not None
        support, query = _support_and_query(features, labels)
        return self.head.from_features(support, labels, query, ways, stages)

    def classify_transformed(
        self, features: Tensor, labels: Tensor, ways: int, stages: Sequence[int]
    ) -> Tensor:
        """The same, where the method's feature transforms have been applied."""
        assert self.head is not None
        support, query = _support_and_query(features, labels)
        with no_autocast(features.device):
            return self.head.classify(support, labels, query, ways, stages)

    def losses(self, inputs: Tensor, labels: Tensor, answers: Tensor, ways: int, noise: Tensor) -> Losses:
        """For meta-training. answers [tasks, q]; noise [tasks, s + q, DRAWS] augment and drop out."""
        if self.on_features:
            return self.feature_losses(inputs, labels, answers, ways, noise)
        with self.world.autocast():
            tasks = Tasks(self.transform(inputs, noise), labels, ways, dropout_keys(noise))
            return self.method.losses(tasks, answers)

    def feature_losses(
        self, features: Tensor, labels: Tensor, answers: Tensor, ways: int, noise: Tensor
    ) -> Losses:
        assert self.head is not None
        support, query = _support_and_query(features, labels)
        with no_autocast(features.device):
            return self.head.feature_losses(support, labels, query, answers, ways, dropout_keys(noise))

    def adapt(self, support: Tensor, labels: Tensor, ways: int) -> Adapted | None:
        """`Method.adapt_to_support`, on inputs."""
        prepare = self.method.feature_transforms if self.on_features else self.transform
        precision = replace(self.world, bf16=self.world.bf16 and not self.on_features).autocast
        with precision():
            adapted = self.method.adapt_to_support(prepare(support), labels, ways)
        return None if adapted is None else precision()(lambda query: adapted(prepare(query)).float())

    def tasks_at_once(self, support: int, query: int, ways: int, stages: int = 1) -> int:
        backbone = self.method.backbone
        if self.on_features:
            each = 4 * (support + query) * (4 * backbone.features + 3 * ways * stages + 3 * (support + query))
        else:
            each = self.method.images_held(support, query) * backbone.activation_bytes
        return max(1, self.world.work_bytes // each)


def _support_and_query(features: Tensor, labels: Tensor) -> list[Tensor]:
    """Copies, since a method may work in place."""
    parts = features.tensor_split([labels.shape[1]], 1)
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]
