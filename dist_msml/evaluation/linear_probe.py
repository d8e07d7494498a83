"""The paper's linear probe: how well a linear layer on the frozen backbone separates unseen classes."""

import numpy as np
import torch
import torch.nn.functional as F

from dist_msml.core.stop import StopRequest
from dist_msml.data.pool import Pool, to_device
from dist_msml.evaluation.features import FeatureBank
from dist_msml.models.backbone import Backbone
from dist_msml.settings import DataSettings

MOST_CLASSES, MOST_IMAGES = 100, 100


def linear_probe_accuracy(
    backbone: Backbone, pool: Pool, data: DataSettings, stop: StopRequest
) -> float | None:
    """Fit on three quarters of each class's images, and return the accuracy on the rest, in percent."""
    world = stop.world
    classes = [members for members in pool.spread_classes(MOST_CLASSES) if len(members) > 1]
    if not classes:
        return None
    each = min(MOST_IMAGES, *map(len, classes))
    rows = np.stack([members[:each] for members in classes])
    features = FeatureBank(backbone, pool, [rows], data, world, stop.check)[rows]
    labels = to_device(np.arange(len(classes)), world.device)[:, None].expand(-1, each)
    cut = each * 3 // 4
    features = (features - features[:, :cut].mean((0, 1))) / features[:, :cut].std().clamp_min(1e-12)
    weight = features.new_zeros(len(classes), backbone.features, requires_grad=True)
    bias = features.new_zeros(len(classes), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(F.linear(features[:, :cut], weight, bias).mT, labels[:, :cut])
        value = value + 1e-3 * weight.square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    return 100 * float(
        (F.linear(features[:, cut:], weight, bias).argmax(-1) == labels[:, cut:]).float().mean()
    )
