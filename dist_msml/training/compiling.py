"""The `compile` setting: which engine takes a phase's steps."""

from dist_msml.core.world import World
from dist_msml.settings import Settings
from dist_msml.training.engines import build_engine
from dist_msml.training.engines.base import Engine, Update
from dist_msml.training.engines.compiled import Compiled, fuse_backbone
from dist_msml.training.phase import Phase

# What `auto` asks of a whole phase, and not of what is left of it, so that a resume makes the same choice.
GRAPH_STEPS = 50
FUSED_BYTES = 1e14  # of activations, whose traffic fusing cuts
# A replay runs no Python, so it would freeze a counter or a random number in anyone else's code.
REPLAYABLE = ("dist_msml.", "torch.", "torchvision.", "timm.")


def engine_for(phase: Phase, settings: Settings, world: World, resumed: bool = False) -> Engine:
    mode, on_gpu = settings.compile, world.device.type == "cuda"
    alone = world.size == 1 and settings.engine == "ddp"
    fuse, graph = mode in ("fuse", "graphs"), mode == "graphs" and on_gpu
    if mode == "auto" and on_gpu and alone:
        work = phase.steps * phase.images * (phase.fusable.activation_bytes if phase.fusable else 0)
        fuse = work >= FUSED_BYTES and not settings.model.activation_checkpointing
        graph = phase.steps >= GRAPH_STEPS and _replayable(phase.update)
    backbone = phase.fusable if fuse else None
    if alone and (backbone or graph):
        return Compiled(phase.update, world, backbone, graph, resumed)
    if graph:
        world.say("Steps run without a CUDA graph: that needs one process and engine=ddp.")
    if backbone:
        fuse_backbone(backbone)
    return build_engine(phase.update, world, settings.engine, settings.deepspeed)


def _replayable(update: Update) -> bool:
    members = [*update.model.modules(), *filter(None, [update.optimizer, update.whole])]
    return all(type(member).__module__.startswith(REPLAYABLE) for member in members)
