"""Spatial features, from every kind of backbone."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dist_msml.core.errors import UserError
from dist_msml.methods import build_method
from dist_msml.models.backbone import Backbone
from dist_msml.settings.values import from_values

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def backbone_for(method, name, options=()):
    values = {"method.name": method, "model.backbone": name, "data.size": 32, "model.weights": "random"}
    return build_method(from_values(values | dict(options))).backbone


def users_map():
    return nn.Sequential(nn.Conv2d(3, 5, 3, stride=(4, 8)), nn.BatchNorm2d(5), nn.ReLU())


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("wrn-10-1", {}, (4, 4, 64)),
        ("resnet12", {"model.options.width": 4}, (2, 2, 40)),
        ("test_resnet", {"model.options.output_stride": 16}, (2, 2, 96)),
        (f"{__file__}:users_map", {}, (8, 4, 5)),
    ],
)
def test_the_pooled_features_are_the_maps_mean(name, options, shape, mirror):
    spatial, pooled = (backbone_for(m, name, options | {"model.mirror": mirror}) for m in ("frn", "protonet"))
    assert spatial.map_shape == shape and pooled.features == shape[-1]
    assert_close(spatial.state_dict(), pooled.state_dict())
    assert_close(spatial(IMAGES).view(2, *shape).mean((1, 2)), pooled(IMAGES))
    with spatial.pooled():
        assert spatial.features == pooled.features and torch.equal(spatial(IMAGES), pooled(IMAGES))
    assert spatial(IMAGES).shape == (2, spatial.features) and spatial.map_shape == shape


def test_conv4s_map_is_what_it_flattens():
    options = {"model.options.width": [4, 5, 6, 7], "model.options.pools": 2}
    spatial, flat = (backbone_for(method, "conv4", options) for method in ("relation", "protonet"))
    assert_close(spatial(IMAGES).view(2, 8, 8, 7), flat(IMAGES).view(2, 7, 8, 8).movedim(1, -1))


def test_a_transformers_map_is_its_patch_tokens():
    backbone = backbone_for("frn", "test_vit")
    assert backbone.map_shape == (2, 2, 64)
    assert_close(backbone(IMAGES), backbone.net.model.forward_features(IMAGES)[:, 1:].flatten(1))


def test_the_flip_average_keeps_each_position_in_its_place():
    backbone = Backbone(nn.AvgPool2d(8), "frozen", 3, 32, mirror=True)
    backbone.keep_map()
    assert_close(backbone(IMAGES), nn.AvgPool2d(8)(IMAGES).movedim(1, -1).flatten(1))


def test_a_network_without_a_map_is_refused():
    with pytest.raises(UserError, match=r"needs a feature map.*remove its pooling"):
        Backbone(nn.Sequential(users_map(), nn.Flatten()), "frozen", 3, 32).keep_map()
    with pytest.raises(UserError, match=r"this one returns \[1, 5, 32\]"):
        Backbone(nn.Sequential(users_map(), nn.Flatten(2)), "frozen", 3, 32)


@pytest.mark.parametrize(("key", "value"), [("width", [8, 8]), ("width", 0), ("pools", 5), ("pools", "two")])
def test_conv4_names_a_bad_option(key, value):
    with pytest.raises(UserError, match=f"model.options.{key} is a"):
        backbone_for("protonet", "conv4", {f"model.options.{key}": value})
