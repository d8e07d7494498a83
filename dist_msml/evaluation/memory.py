"""How much work to take at once, and how the image budget is divided."""

import torch

from dist_msml.core.world import World
from dist_msml.methods import Method
from dist_msml.models.backbone import Backbone
from dist_msml.settings import EpisodeSettings, Settings

CPU_WORK_BYTES = 128 << 20  # a CPU is fastest on small batches, whose activations stay near its caches


def work_bytes(world: World) -> int:
    """The room for activations. It depends on the hardware alone, so a run repeats on the same hardware."""
    if world.device.type != "cuda":
        return CPU_WORK_BYTES
    return int(torch.cuda.get_device_properties(world.device).total_memory) // (3 * world.ranks_per_device)


def tasks_at_once(method: Method, shape: EpisodeSettings, world: World) -> int:
    images = method.images_held(shape.ways * shape.shots, shape.ways * shape.queries)
    return max(1, work_bytes(world) // (images * method.backbone.activation_bytes))


def images_at_once(backbone: Backbone, world: World) -> int:
    return min(max(8, work_bytes(world) // backbone.activation_bytes), 1024)


def training_budget(settings: Settings) -> int:
    """Bytes for the training images. The rest is for the classes that are scored."""
    return int(settings.data.memory_gb * 1e9 * 0.75)


def scoring_budget(settings: Settings) -> int:
    return int(settings.data.memory_gb * 1e9) - training_budget(settings)
