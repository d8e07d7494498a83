"""MSML as others would write it, from the paper's description, on ordinary PyTorch layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.kernels import plain_step
from dist_msml.methods.msml import MSML
from dist_msml.models.layers import ConvNorm
from dist_msml.models.wrn import Block, WideResNet


class PlainNorm(nn.BatchNorm2d):
    """Batch norm over each of `tasks` equal groups of images."""

    tasks = 1

    def forward(self, x: Tensor) -> Tensor:
        if self.tasks == 1:
            return super().forward(x)
        return torch.cat([nn.BatchNorm2d.forward(self, part) for part in x.chunk(self.tasks)])


def plain_layer(ours: ConvNorm) -> nn.Module:
    outputs, inputs, kernel, _ = ours.weight.shape
    conv, norm = nn.Conv2d(inputs, outputs, kernel, ours.stride, ours.padding), PlainNorm(outputs)
    for plain, source in ((conv, ours), (norm, ours.norm)):
        plain.to(ours.weight.device).load_state_dict(source.state_dict(), strict=False)
        for name, parameter in plain.named_parameters():
            parameter.requires_grad_(source.get_parameter(name).requires_grad)
    return nn.Sequential(conv, norm)


class PlainBlock(nn.Module):
    def __init__(self, ours: Block) -> None:
        super().__init__()
        first, second = plain_layer(ours.first), plain_layer(ours.second)
        self.branch = nn.Sequential(first, nn.ReLU(inplace=True), nn.Dropout(ours.dropout.rate), second)
        self.shortcut = plain_layer(ours.shortcut) if isinstance(ours.shortcut, ConvNorm) else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.shortcut(x), inplace=True)


def plain_wrn(ours: nn.Module, layout: torch.memory_format = torch.channels_last) -> nn.Module:
    """A copy of our WRN, with its weights and its choice of trainable parameters."""
    assert isinstance(ours, WideResNet)
    blocks = (PlainBlock(block) for block in ours.blocks if isinstance(block, Block))
    widening = [plain_layer(ours.widening), nn.ReLU(inplace=True)] if ours.widening else []
    stem, pooling = (plain_layer(ours.stem), nn.ReLU(inplace=True)), (nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net = nn.Sequential(*stem, *blocks, *widening, *pooling)
    return net.to(ours.stem.weight.device, memory_format=layout)  # type: ignore[call-overload, no-any-return]


class Baseline:
    """One first-order outer step of the paper's recipe, on images that are ready."""

    layout = torch.channels_last

    def __init__(self, ours: MSML, autocast: Callable[[], AbstractContextManager[object]]) -> None:
        self.net, self.stages, self.autocast = (
            plain_wrn(ours.backbone.net, self.layout),
            ours.stages,
            autocast,
        )
        self.weight, self.bias = (nn.Parameter(p.detach().clone()) for p in (ours.weight, ours.bias))
        self.scale = ours.feature_transforms
        self.step_sizes = [ours.settings.step_size * factor for factor in ours.settings.step_factors()]
        trained, on_gpu = [p for p in self.net.parameters() if p.requires_grad], self.weight.is_cuda
        self.optimizer = torch.optim.Adam(trained, 1e-4, fused=on_gpu, capturable=on_gpu)

    def step(self, support: Tensor, labels: Tensor, query: Tensor, answers: Tensor) -> Tensor:
        """support [tasks, s, c, h, w], labels [s], query [tasks, q, c, h, w], answers [q] -> the loss"""
        self.optimizer.zero_grad()
        self.weight.grad = self.bias.grad = None
        loss = self.backward(support, labels, query, answers)
        self.optimizer.step()
        with torch.no_grad():
            assert self.weight.grad is not None and self.bias.grad is not None
            self.weight -= 0.01 * (self.weight.grad - self.weight @ self.weight.grad.T @ self.weight)
            self.bias -= 0.01 * self.bias.grad
        return loss

    def backward(self, support: Tensor, labels: Tensor, query: Tensor, answers: Tensor) -> Tensor:
        raise NotImplementedError


class Published(Baseline):
    """float32, one task at a time, the backbone run at every inner step and at every stage."""

    layout = torch.contiguous_format

    def backward(self, support: Tensor, labels: Tensor, query: Tensor, answers: Tensor) -> Tensor:
        total = support.new_zeros(())
        for own, other in zip(support.contiguous(), query.contiguous(), strict=True):
            weight, bias, loss = self.weight * 1, self.bias * 1, support.new_zeros(())
            for count, size in enumerate(self.step_sizes, start=1):
                inner = F.cross_entropy(self.scale(self.net(own)) @ weight + bias, labels)
                grad, grad_bias = torch.autograd.grad(inner, (weight, bias))
                weight, bias = weight - size * (grad - weight @ grad.T @ weight), bias - size * grad_bias
                if count in self.stages:
                    loss = loss + self.stages[count] * F.cross_entropy(
                        self.scale(self.net(other)) @ weight + bias, answers
                    )
            (loss / len(support)).backward()
            total += loss.detach() / len(support)
        return total


class Plain(Baseline):
    """The backbone once, tasks batched, bf16 where it is native, channels last, the loop on autograd."""

    def backward(self, support: Tensor, labels: Tensor, query: Tensor, answers: Tensor) -> Tensor:
        with torch.no_grad():
            own = self._embed(support)
        other, loss = self._embed(query), support.new_zeros(())
        targets = F.one_hot(labels, len(self.bias)).float()
        weight, bias = self.weight.expand(len(own), -1, -1), self.bias.expand(len(own), 1, -1)
        for count, size in enumerate(self.step_sizes, start=1):
            weight, bias = plain_step(own, targets, weight, bias, size, first_order=True)
            if count in self.stages:
                logits = (other @ weight + bias).flatten(0, 1)
                loss = loss + self.stages[count] * F.cross_entropy(logits, answers.repeat(len(own)))
        loss.backward()
        return loss.detach()

    def _embed(self, images: Tensor) -> Tensor:
        for layer in self.net.modules():
            if isinstance(layer, PlainNorm):
                layer.tasks = len(images)
        with self.autocast():
            features: Tensor = self.net(images.flatten(0, 1).contiguous(memory_format=self.layout))
        return self.scale(features.float()).unflatten(0, images.shape[:2])
