"""Engines reduce, shard and step. They know nothing of methods."""

from dist_msml.core.world import World
from dist_msml.settings import DeepSpeedSettings
from dist_msml.training.engines.base import DataParallel, Engine, Update
from dist_msml.training.engines.deepspeed import DeepSpeed, check_deepspeed
from dist_msml.training.engines.deepspeed_config import deepspeed_config
from dist_msml.training.engines.zero3 import Zero3


def check_engine(name: str, deepspeed: DeepSpeedSettings, world: World) -> None:
    if name == "deepspeed":
        check_deepspeed(deepspeed, world.device)


def shards_parameters(name: str, deepspeed: DeepSpeedSettings) -> bool:
    return name == "deepspeed" and deepspeed_config(deepspeed)["zero_optimization"]["stage"] == 3


def build_engine(update: Update, world: World, name: str, deepspeed: DeepSpeedSettings) -> Engine:
    if name == "deepspeed" and update.optimizer:  # a head alone leaves DeepSpeed nothing to do
        kind = Zero3 if shards_parameters(name, deepspeed) else DeepSpeed
        return kind(update, world, deepspeed_config(deepspeed))
    return DataParallel(update, world)
