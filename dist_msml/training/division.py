"""How a meta-training step is divided: by tasks where they share out evenly and fit, and else by images."""

from dataclasses import dataclass

from dist_msml.evaluation.features import images_at_once
from dist_msml.evaluation.runner import TaskRunner
from dist_msml.settings import EpisodeSettings, TrainSettings

UNEVEN = 1.05  # the busiest rank's tasks over the mean, from which sharing images repays its messages
CPU_ROOM = 8  # a CPU's `work_bytes` are sized for its caches. It has memory for so many times more.


@dataclass(frozen=True)
class Division:
    #: Whether the ranks share the tasks' images, and not the tasks.
    by_images: bool
    #: Tasks at once: on each rank, or by images on all ranks together.
    tasks: int
    #: By images, how many of them the backbone takes at once, if they need not all be there.
    micro_batch: int | None = None
    #: Whether the backbone runs twice, without and then with a graph, since a task's activations do not fit.
    recompute: bool = False

    def describe(self, ranks: int, tasks: int) -> list[str]:
        lines = {
            f"Meta-training deals each step's images over the {ranks} ranks.": self.by_images and ranks > 1,
            f"A task is recomputed in micro-batches of up to {self.micro_batch} images.": self.recompute,
            f"{ranks - tasks} of {ranks} ranks will be idle in meta-training: raise train.tasks_per_step.": (
                ranks > tasks and not self.by_images
            ),
        }
        return [line for line, holds in lines.items() if holds]


def divide(runner: TaskRunner, train: TrainSettings, shape: EpisodeSettings) -> Division:
    world, backbone, total = runner.world, runner.method.backbone, train.tasks_per_step
    support, queries = shape.ways * shape.shots, shape.ways * shape.queries
    images, most = support + queries, -(-total // world.size)
    room = world.work_bytes * (1 if world.device.type == "cuda" else CPU_ROOM)
    fitting = train.micro_batch or max(1, room // backbone.activation_bytes)
    too_large = backbone.task_independent and images > fitting
    if not (runner.can_deal(images) and (too_large or most * world.size > UNEVEN * total)):
        at_once = runner.tasks_at_once(support, queries, shape.ways, len(runner.method.stages))
        return Division(False, evenly(most, train.tasks_per_part or at_once))
    keeps_graph = train.backbone != "none" or not backbone.task_independent
    at_once = max(1, fitting * world.size // images) if keeps_graph else total
    tasks = evenly(total, train.tasks_per_part * world.size if train.tasks_per_part else at_once)
    if not backbone.task_independent:
        return Division(True, tasks)
    micro_batch = train.micro_batch or min(images_at_once(backbone, world), max(8, fitting))
    return Division(True, tasks, micro_batch, keeps_graph and tasks * images > fitting * world.size)


def evenly(total: int, most: int) -> int:
    """The size of the fewest and most equal pieces of `total` that are no larger than `most`."""
    return -(-total // -(-total // most))
