"""A backbone of your own: three strided convolutions, from PyTorch's ordinary layers.

dist-msml train model.backbone=examples/strided.py:strided model.options.width=48
"""

from torch import nn


def strided(channels: int, dropout: float, width: int = 32) -> nn.Module:
    """[images, channels, size, size] -> [images, 4 * width]"""
    layers: list[nn.Module] = []
    for inputs in (channels, width, width):
        layers += [nn.Conv2d(inputs, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(dropout))
