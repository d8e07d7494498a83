"""Wraps any network from images to features, so that tasks keep their statistics and dropout apart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from dist_msml.core.errors import UserError
from dist_msml.data.tasks import Tasks
from dist_msml.models.layers import Pass, Scope, TaskDropout, TaskNorm
from dist_msml.models.measuring import measure
from dist_msml.models.recomputing import in_force
from dist_msml.settings.sections import Norm

FROZEN = Pass()


class _ForeignNorm(TaskNorm):
    """Stands in for a network's own batch norm, whose input may have a row for each token of each image."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() > 2 or len(x) == self.scope.images or self.scope.current.statistics != "task":
            return super().forward(x)
        return super().forward(x.unflatten(0, (self.scope.images, -1)).mT).mT.flatten(0, 1)


class Backbone(nn.Module):
    """`net` maps [images, channels, size, size] to [images, features], or to a map [images, c, h, w].

    A map is averaged over its positions, unless `keep_map` is called. A network that pools by itself may have
    an attribute `returns_map`, which is set while its map is wanted.

    Its batch norm and dropout layers are replaced by ours, which obey the Pass. Everything else stays in
    evaluation mode, so that no layer draws random numbers or mixes images behind our back.
    """

    def __init__(
        self,
        net: nn.Module,
        norm: Norm,
        channels: int,
        size: int,
        outside_data: str | None = None,
        mirror: bool = False,
    ) -> None:
        super().__init__()
        #: Whether, under running statistics, an image's features are averaged with its flipped copy's.
        self.mirror = mirror
        #: Where the weights come from, if they were trained elsewhere.
        self.outside_data = outside_data
        #: The identities of the classes that the weights were trained on, if they come from another run.
        self.seen_classes: list[str] = []
        #: What it was built from, beside its weights. Without that, its features are never cached.
        self.definition: str | None = None
        self.net, self.norm, self.scope = _task_aware(net).eval(), norm, Scope()
        # In evaluation mode some of timm's layers keep values computed from their weights, which go stale.
        self._caching = [layer for layer in self.net.modules() if hasattr(layer, "attention_bias_cache")]
        self.image_shape = (channels, size, size)
        #: `net`, compiled for the passes that train it. Scoring has other shapes, and never repays that.
        self.fused: Callable[[Tensor], Tensor] | None = None
        for seed, layer in enumerate(self.net.modules()):
            if isinstance(layer, TaskNorm | TaskDropout):
                layer.scope = self.scope
            if isinstance(layer, TaskDropout):
                layer.seed = seed
        self.has_statistics = any(isinstance(layer, TaskNorm) for layer in self.net.modules())
        self.has_dropout = any(isinstance(layer, TaskDropout) and layer.rate for layer in self.net.modules())
        #: Whether features are the last map, and the (height, width, channels) that they are flattened from.
        self.spatial, self.map_shape = False, (1, 1, 0)
        self._measure()
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def keep_map(self, spatial: bool = True) -> None:
        """Choose spatial or pooled features. The weights are the same for both."""
        if spatial != self.spatial:
            self.spatial = spatial
            if hasattr(self.net, "returns_map"):
                self.net.returns_map = spatial  # type: ignore[assignment]
            self._measure()

    @contextmanager
    def pooled(self) -> Iterator[None]:
        """Pretraining pools, whatever the method, so that any method can reuse its backbone."""
        spatial = self.spatial
        self.keep_map(False)
        try:
            yield
        finally:
            self.keep_map(spatial)

    def _measure(self) -> None:
        shapes: list[torch.Size] = []
        with self.net.register_forward_hook(lambda _net, _images, output: shapes.append(output.shape)):
            self.features, self.activation_bytes = measure(
                self, self.image_shape, "check data.size and data.channels"
            )
        if self.spatial and len(shapes[0]) != 4:
            raise UserError(
                "this method needs a feature map, and the backbone returns a vector for each image: "
                "remove its pooling and flattening, so that it returns [images, channels, height, width]"
            )
        height, width = shapes[0][2:] if self.spatial else (1, 1)
        self.map_shape = (height, width, self.features // (height * width))

    @property
    def task_independent(self) -> bool:
        """Whether an image has the same features in every task."""
        return self.norm == "frozen" or not self.has_statistics

    @property
    def transductive(self) -> bool:
        return self.norm == "batch" and self.has_statistics

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # the layers stay in evaluation mode
        return self

    def forward(self, images: Tensor, how: Pass = FROZEN) -> Tensor:
        if not (self.mirror and how.statistics == "running"):
            return self._run(images, how).flatten(1)
        last = images.movedim(1, -1)
        pairs = torch.stack([last, last.flip(2)], 1).flatten(0, 1).movedim(-1, 1)  # still task after task
        keys = None if how.keys is None else how.keys.repeat_interleave(2)
        plain, flipped = self._run(pairs, replace(how, keys=keys)).unflatten(0, (-1, 2)).unbind(1)
        # A flipped image's map is flipped back, so that each position keeps its part of the image.
        return ((plain + (flipped.flip(2) if flipped.dim() == 4 else flipped)) / 2).flatten(1)

    def _run(self, images: Tensor, how: Pass) -> Tensor:
        """[images, features], or a map [images, height, width, channels]"""
        try:
            with in_force(self.scope, how, len(images)):
                features: Tensor = ((torch.is_grad_enabled() and self.fused) or self.net)(images)
        finally:
            for layer in self._caching:
                layer.attention_bias_cache = {}  # type: ignore[assignment]
        if features.dim() not in (2, 4):
            raise UserError(
                "a backbone returns [images, features] or [images, channels, height, width]; "
                f"this one returns {list(features.shape)}"
            )
        if features.dim() == 4:
            features = features.movedim(1, -1) if self.spatial else features.mean((2, 3))
        return features.to(torch.promote_types(features.dtype, torch.float32), copy=True)

    def embed(self, tasks: Tasks) -> tuple[Tensor, Tensor]:
        """Support features [tasks, s, d] and query features [tasks, q, d], with one run for each image."""
        s = tasks.support_size
        if self.transductive:
            return self.embed_part(tasks, slice(s)), self.embed_part(tasks, slice(s, None))
        features = self.embed_part(tasks, slice(None), reference=s)
        return features[:, :s], features[:, s:]

    def embed_part(self, tasks: Tasks, part: slice, reference: int | None = None) -> Tensor:
        """Features [tasks, images, d] of some of each task's images, normalised by the first `reference`."""
        keys = None if tasks.keys is None else tasks.keys[:, part].flatten()
        how = Pass("running" if self.task_independent else "task", len(tasks), reference, keys)
        images = tasks.images[:, part].movedim(2, -1).flatten(0, 1).permute(0, 3, 1, 2)
        return self(images, how).unflatten(0, (len(tasks), -1))


def _task_aware(module: nn.Module) -> nn.Module:
    if type(module) is nn.Dropout and module.p:
        return TaskDropout(module.p)
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        norm = _ForeignNorm(module.num_features, module.eps)
        norm.load_state_dict(module.state_dict(), strict=False)
        # timm's norm layers may have their activation built in.
        return nn.Sequential(norm, module.get_submodule("act")) if hasattr(module, "act") else norm
    if type(module) is nn.Conv2d and module.kernel_size == (1, 1) and module.in_channels < 8:
        _stride_by_slicing(module)
    for name, child in module.named_children():
        setattr(module, name, _task_aware(child))
    return module


def _stride_by_slicing(conv: nn.Conv2d) -> None:
    """On a CPU, PyTorch's backward pass corrupts memory for a narrow, strided 1x1 filter, channels last."""
    if conv.padding == (0, 0):
        (down, across), conv.stride = conv.stride, (1, 1)
        conv.register_forward_pre_hook(lambda _, inputs: inputs[0][..., ::down, ::across])
