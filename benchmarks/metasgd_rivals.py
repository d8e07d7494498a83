"""A second-order Meta-SGD step as users of learn2learn, higher and torch.func write it."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from dist_msml.data.tasks import Tasks
from dist_msml.methods.metasgd import MetaSGD
from dist_msml.models.conv4 import Conv4


class WrittenOutNorm(nn.BatchNorm2d):
    """For `vmap`. There PyTorch's own has an inexact second derivative, and fails on its way to cuDNN."""

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean((0, 2, 3), keepdim=True)
        scale = self.weight * (centred.square().mean((0, 2, 3)) + self.eps).rsqrt()
        return torch.addcmul(self.bias[:, None, None], centred, scale[:, None, None])


class Rival(nn.Module):
    """The method's Conv4, head and step sizes in PyTorch's own layers, with `batch` statistics."""

    def __init__(self, method: MetaSGD, norm: type[nn.BatchNorm2d] = nn.BatchNorm2d) -> None:
        super().__init__()
        ours = method.backbone.net
        assert isinstance(ours, Conv4) and ours.hidden
        layers: list[nn.Module] = []
        for block in ours.blocks:
            outputs, inputs = block.get_parameter("weight").shape[:2]
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            layers += [convolution, norm(outputs, track_running_stats=False), nn.ReLU(), nn.MaxPool2d(2)]
        hidden, head = nn.Linear(ours.hidden.in_features, len(method.weight)), nn.Linear(*method.weight.shape)
        self.net = nn.Sequential(*layers, nn.Flatten(), hidden, nn.ReLU(), head).to(method.weight)
        self.net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.sizes = nn.ParameterList(copy.deepcopy(list(self.net.parameters())))
        with torch.no_grad():
            for theirs, value in zip(self.parameters(), as_rival(method, lambda p: p), strict=True):
                theirs.copy_(value)

    def images(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=torch.channels_last)

    def learn2learn(self, tasks: Tasks) -> Tensor:
        import learn2learn

        learner = learn2learn.algorithms.MetaSGD(self.net, lrs=self.sizes).clone()
        learner.adapt(F.cross_entropy(learner(self.images(tasks.support[0])), tasks.labels[0]))
        logits: Tensor = learner(self.images(tasks.query[0]))
        return logits[None]

    def higher(self, tasks: Tasks) -> Tensor:
        import higher

        def scale(gradients: list[Tensor]) -> list[Tensor]:
            return [size * gradient for size, gradient in zip(self.sizes, gradients, strict=True)]

        descent = torch.optim.SGD(self.net.parameters(), lr=1.0)
        with higher.innerloop_ctx(self.net, descent, copy_initial_weights=False) as (net, optimizer):
            loss = F.cross_entropy(net(self.images(tasks.support[0])), tasks.labels[0])
            optimizer.step(loss, grad_callback=scale)
            logits: Tensor = net(self.images(tasks.query[0]))
        return logits[None]

    def vmap(self, tasks: Tasks) -> Tensor:
        weights: dict[str, Tensor] = dict(self.net.named_parameters())

        def loss(weights: dict[str, Tensor], images: Tensor, labels: Tensor) -> Tensor:
            return F.cross_entropy(functional_call(self.net, weights, images), labels)

        def one_task(support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
            moves = zip(grad(loss)(weights, support, labels).items(), self.sizes, strict=True)
            adapted = {name: weights[name] - size * gradient for (name, gradient), size in moves}
            logits: Tensor = functional_call(self.net, adapted, query)
            return logits

        logits: Tensor = vmap(one_task)(tasks.support, tasks.labels, tasks.query)
        return logits


def as_rival(method: MetaSGD, read: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """What `read` gives for each of the method's parameters, in the order and shapes of a Rival's."""
    sizes = {name: read(size) for name, size in method.step_sizes.items()}
    weights = [read(method.backbone.get_parameter(name)) for name in method.network.shapes]
    weights += [read(method.weight).T, read(method.bias)]
    return [
        *weights,
        *method.network.unflatten(sizes["backbone"]).values(),
        sizes["head"].T,
        sizes["bias"][0],
    ]
