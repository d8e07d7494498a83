"""Engines reduce, shard and step. They know nothing of methods."""

from dist_msml.core.world import World
from dist_msml.settings import DeepSpeedSettings
from dist_msml.training.engines.base import DataParallel, Engine, Update
from dist_msml.training.engines.deepspeed import DeepSpeed, check_deepspeed


def check_engine(name: str, deepspeed: DeepSpeedSettings, world: World) -> None:
    if name == "deepspeed":
        check_deepspeed(deepspeed, world.device)


def build_engine(update: Update, world: World, name: str, deepspeed: DeepSpeedSettings) -> Engine:
    if name == "deepspeed" and update.optimizer:  # a head alone leaves DeepSpeed nothing to do
        return DeepSpeed(update, world, deepspeed)
    return DataParallel(update, world)
