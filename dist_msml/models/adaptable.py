"""Runs any backbone with other weights for each task."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from dist_msml.core.borrowed import borrowed
from dist_msml.data.tasks import Tasks
from dist_msml.models.backbone import Backbone
from dist_msml.models.convolution import conv2d
from dist_msml.models.layers import ConvNorm, Pass, TaskLinear, TaskNorm
from dist_msml.models.measuring import layers_with_parameters

NORMS = (F.batch_norm, F.group_norm, F.instance_norm, F.layer_norm, F.rms_norm)
SMALL_TASK_BYTES = 10 << 20  # of activations


class Adaptable:
    """A backbone as a function of one flat vector of weights, so that an inner step is one operation.

    Our own layers take weights with a leading task dimension. A network with any other layer runs in `vmap`.
    """

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        layers = layers_with_parameters(backbone)
        self.own_layers = all(type(layer) in (ConvNorm, TaskNorm, TaskLinear) for layer in layers)
        # A task's own mean cancels these biases, so they have nothing to adapt.
        idle = {id(m.bias) for m in layers if isinstance(m, ConvNorm) and not backbone.task_independent}
        self.shapes = {name: _stored(p).shape for name, p in backbone.named_parameters() if id(p) not in idle}
        self.sizes = [shape.numel() for shape in self.shapes.values()]

    def flatten(self) -> Tensor:
        """The backbone's own weights, [size]."""
        return torch.cat([_stored(self.backbone.get_parameter(name)).flatten() for name in self.shapes])

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """[..., size] -> views [..., *shape], by the names of the backbone's parameters."""
        named = {}
        for (name, shape), piece in zip(self.shapes.items(), flat.split(self.sizes, -1), strict=True):
            piece = piece.view(flat.shape[:-1] + shape)
            named[name] = piece.movedim(-1, -3) if len(shape) == 4 else piece
        return named

    def groups(self, tasks: Tasks) -> list[Tasks]:
        """The batches in which to run these tasks.

        On a CPU a large task runs alone, in the cache. Small ones go together, which saves calls.
        """
        small = self.own_layers and tasks.images.shape[1] * self.backbone.activation_bytes <= SMALL_TASK_BYTES
        return tasks.one_by_one() if tasks.images.is_cpu and len(tasks) > 1 and not small else [tasks]

    def support(self, weights: Tensor, tasks: Tasks) -> Tensor:
        """weights [tasks, size] -> features [tasks, s, d]"""
        return self._embed(weights, tasks, slice(tasks.support_size), None)

    def query(self, weights: Tensor, tasks: Tasks) -> Tensor:
        """weights [tasks, size] -> features [tasks, q, d]"""
        s = tasks.support_size
        if self.backbone.task_independent or self.backbone.transductive:
            return self._embed(weights, tasks, slice(s, None), None)
        return self._embed(weights, tasks, slice(None), s)[:, s:]

    def _embed(self, weights: Tensor, tasks: Tasks, part: slice, reference: int | None) -> Tensor:
        def run(weights: Tensor, images: Tensor, keys: Tensor | None) -> Tensor:
            """For all tasks, or without their dimension for one; images are [..., images, h, w, channels]."""
            count, keys = weights.shape[:-1].numel(), None if keys is None else keys.flatten()
            how = Pass(
                "running" if self.backbone.task_independent else "task",
                count,
                reference,
                keys,
                recompute=False,
            )
            inputs = (images.flatten(0, -4).permute(0, 3, 1, 2), how)
            features: Tensor = functional_call(self.backbone, self.unflatten(weights), inputs)
            return features.unflatten(0, images.shape[:-3])

        images, keys = (
            tasks.images[:, part].movedim(2, -1),
            None if tasks.keys is None else tasks.keys[:, part],
        )
        if self.own_layers:
            return run(weights, images, keys)
        # The fused attention kernels have no second derivative.
        with _InnerLoopOperations(), sdpa_kernel(SDPBackend.MATH):
            if len(tasks) == 1:
                return run(weights.squeeze(0), images[0], keys)[None]
            features: Tensor = vmap(run, (0, 0, None if keys is None else 0))(weights, images, keys)
            return features


class _InnerLoopOperations(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in NORMS and args[0].itemsize < 4:
            # In `vmap` under autocast, they or their gradients fail on a mix of types.
            args = (args[0].float(), *args[1:])
        if func is F.group_norm:  # in `vmap`, torch 2.11 fails on channels-last input
            args = (args[0].contiguous(), *args[1:])
        if func is F.batch_norm:
            # cuDNN's route asks for a layout, which `vmap` hides.
            with borrowed(torch.backends.cudnn, "enabled", False):
                return func(*args, **(kwargs or {}))
        return (conv2d if func is torch.conv2d else func)(*args, **(kwargs or {}))


def _stored(parameter: Tensor) -> Tensor:
    """Filters lie channels last in the flat vector."""
    return parameter.movedim(1, -1) if parameter.dim() == 4 else parameter
