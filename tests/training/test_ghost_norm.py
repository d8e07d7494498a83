"""Ghost batch norm against PyTorch's own layers, and on any number of ranks."""

import copy

import torch
from torch import nn

from dist_msml.models.backbone import Backbone
from dist_msml.models.ghost_norm import RunningStatistics
from dist_msml.models.layers import Pass, TaskNorm


def test_each_group_is_normalised_as_pytorch_would_normalise_it_alone():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4, momentum=None), nn.ReLU(), nn.Flatten())
    backbone = Backbone(copy.deepcopy(plain), "frozen", 1, 5).double()
    plain.double()
    (norm,) = (layer for layer in backbone.modules() if isinstance(layer, TaskNorm))
    running = RunningStatistics([norm], 0.1, lambda _: None)
    images = torch.randn(10, 1, 5, 5).double() + torch.arange(10).view(-1, 1, 1, 1)
    theirs = torch.cat([plain(group) for group in images.split([4, 3, 3])])
    ours = torch.cat(
        [backbone(images[:7], Pass("batch", groups=(4, 3))), backbone(images[7:], Pass("batch", groups=(3,)))]
    )
    running.move()
    running.move()  # no group has run since
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(norm.running_mean, 0.1 * plain[1].running_mean)
    torch.testing.assert_close(norm.running_var, 0.9 + 0.1 * plain[1].running_var)
    torch.testing.assert_close(
        torch.autograd.grad(ours.square().sum(), list(backbone.parameters())),
        torch.autograd.grad(theirs.square().sum(), list(plain.parameters())),
    )
