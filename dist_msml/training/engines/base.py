"""Engines turn each rank's losses into one update of the weights. They know nothing of methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dist_msml.core.world import World
from dist_msml.training.engines.buckets import Buckets

#: Runs one forward pass of a step, and returns its metrics. The first is the loss. All are weighted already,
#: so that their sums over micro-batches and ranks are the step's.
MicroBatch = Callable[[], Tensor]


class PureMicroBatch(partial[Tensor]):
    """One that differs from step to step only in the values of its positional arguments, all tensors."""


@dataclass(frozen=True)
class Update:
    """What a phase trains, and how.

    model      holds every parameter, under the name that it has in a checkpoint
    optimizer  works element by element, so an engine may flatten and shard its parameters
    whole      works on whole matrices, so every rank runs it, and its parameters must stay as they are
    metrics    how many a MicroBatch returns
    settle     every rank calls it once a step, after its micro-batches; it may talk to the other ranks
    overlap    whether no backward pass talks to the other ranks, so that gradients may travel during one
    """

    model: nn.Module
    optimizer: Optimizer | None
    whole: Optimizer | None
    metrics: int
    settle: Callable[[], None] = lambda: None
    overlap: bool = False


def parameters_of(optimizer: Optimizer | None) -> list[nn.Parameter]:
    return [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []


class Engine(ABC):
    def __init__(self, update: Update, world: World) -> None:
        self.update, self.world = update, world
        names = {parameter: name for name, parameter in update.model.named_parameters()}
        #: The parameters of `update.optimizer` and of `update.whole` by name, each in its optimizer's order.
        self.named, self._named_whole = (
            {names[parameter]: parameter for parameter in parameters_of(optimizer)}
            for optimizer in (update.optimizer, update.whole)
        )
        self.optimizers = [optimizer for optimizer in (update.optimizer, update.whole) if optimizer]
        self._first_lrs = [[g["lr"] for g in optimizer.param_groups] for optimizer in self.optimizers]

    def scale_learning_rates(self, factor: float) -> float:
        """Set every learning rate to `factor` times its first value, and return the first group's."""
        self._set_learning_rates(factor)
        return float(self.optimizers[0].param_groups[0]["lr"])

    def _set_learning_rates(self, factor: float | Tensor) -> None:
        for optimizer, lrs in zip(self.optimizers, self._first_lrs, strict=True):
            for group, lr in zip(optimizer.param_groups, lrs, strict=True):
                group["lr"] = lr * factor

    def accumulate(self, micro_batches: Iterable[MicroBatch], message: "GradientMessage") -> None:
        """Add up this rank's gradients and metrics. It may have fewer micro-batches than others, or none."""
        for micro_batch in micro_batches:
            self._loss(micro_batch, message).backward()
        self.update.settle()

    def _loss(self, micro_batch: MicroBatch, message: "GradientMessage") -> Tensor:
        with self.world.autocast():
            metrics = micro_batch()
        message.metrics.add_(metrics.detach())
        return metrics[0]

    @abstractmethod
    def step(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        """Take one step, together with the other ranks. Returns the metrics, summed over them all."""

    def close(self) -> None:  # noqa: B027
        """Leave whole parameters in the model. Every rank calls this after the last step."""

    def optimizer_state(self) -> dict[str, Tensor]:
        """On rank 0, whole tensors named `<parameter>/<state>`, from any engine. Every rank calls this."""
        return self._elementwise_state() | _state_of(self.update.whole, self._named_whole)

    def load_optimizer_state(self, state: dict[str, Tensor]) -> None:
        whole = {label: v for label, v in state.items() if label.rsplit("/", 1)[0] in self._named_whole}
        _load_state(self.update.whole, self._named_whole, whole)
        self._load_elementwise_state({label: v for label, v in state.items() if label not in whole})

    def _elementwise_state(self) -> dict[str, Tensor]:
        """That of `update.optimizer`. An engine that flattens it replaces this method and the next."""
        return _state_of(self.update.optimizer, self.named)

    def _load_elementwise_state(self, state: dict[str, Tensor]) -> None:
        _load_state(self.update.optimizer, self.named, state)


def _state_of(optimizer: Optimizer | None, named: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    state = optimizer.state if optimizer else {}
    return {
        f"{name}/{key}": value
        for name, parameter in named.items()
        for key, value in state.get(parameter, {}).items()
    }


def _load_state(
    optimizer: Optimizer | None, named: dict[str, nn.Parameter], state: dict[str, Tensor]
) -> None:
    if not optimizer:
        return
    order = {name: index for index, name in enumerate(named)}
    nested: dict[int, dict[str, Tensor]] = {}
    for label, value in state.items():
        name, key = label.rsplit("/", 1)
        if key != "step":  # fused optimizers need their state laid out like its parameter
            value = torch.empty_like(named[name]).copy_(value)
        nested.setdefault(order[name], {})[key] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": nested})


class Layout:
    """The places of some parameters in one flat tensor. Each keeps its memory format."""

    ALIGNMENT = 16  # elements: convolution kernels are fastest on aligned weights

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        self.sizes = [p.numel() + -p.numel() % self.ALIGNMENT for p in parameters]
        self.size = sum(self.sizes)

    def views(self, flat: Tensor) -> list[Tensor]:
        pieces = zip(self.parameters, flat.split([*self.sizes, len(flat) - self.size]), strict=False)
        return [piece.as_strided(parameter.shape, parameter.stride()) for parameter, piece in pieces]

    @torch.no_grad()
    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        flat = self.parameters[0].new_zeros(self.size)
        for view, tensor in zip(self.views(flat), tensors, strict=True):
            view.copy_(tensor)
        return flat

    def new_gradient(self, extra: int = 0) -> Tensor:
        """Zeros, into which backward passes will add the parameters' gradients, and `extra` more."""
        flat = self.parameters[0].new_zeros(self.size + extra)
        for parameter, view in zip(self.parameters, self.views(flat), strict=True):
            parameter.grad = view
        return flat


class GradientMessage:
    """One buffer for some parameters' gradients and a step's metrics, so that they travel together."""

    def __init__(self, parameters: Sequence[nn.Parameter], metrics: int, device: torch.device) -> None:
        self.buffer = (
            Layout(parameters).new_gradient(metrics) if parameters else torch.zeros(metrics, device=device)
        )
        self.metrics = self.buffer[-metrics:]


class DataParallel(Engine):
    """Plain PyTorch. It sums the gradient in one all-reduce, or in a few during the last backward pass."""

    def __init__(self, update: Update, world: World) -> None:
        super().__init__(update, world)
        trained = {*parameters_of(update.optimizer), *parameters_of(update.whole)}
        parameters = [parameter for parameter in update.model.parameters() if parameter in trained][::-1]
        self.message = GradientMessage(parameters, update.metrics, world.device)
        early = parameters if update.overlap and world.size > 1 else []
        self.buckets = Buckets(self.message.buffer, early, Layout(early).sizes, world)

    def step(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        self.message.buffer.zero_()
        micro_batches = list(micro_batches)
        for micro_batch in micro_batches[:-1]:
            self._loss(micro_batch, self.message).backward()
        if micro_batches:
            self.buckets.backward(self._loss(micro_batches[-1], self.message))
        self.buckets.finish()
        self.update.settle()
        for optimizer in self.optimizers:
            optimizer.step()
        return self.message.metrics.clone()
