"""The `compile` setting."""

from dist_msml.core.errors import UserError
from dist_msml.evaluation.runner import TaskRunner


def compile_backbone(runner: TaskRunner, mode: str) -> None:
    """Have the backbone compiled at its first use. The names of its weights stay as they are."""
    if mode == "none":
        return
    if runner.head is None:
        raise UserError(
            f"compile={mode} needs a method that adapts the head alone: "
            "a compiled backbone can neither take each task's weights nor be differentiated twice"
        )
    runner.method.backbone.net.compile(mode="reduce-overhead" if mode == "graphs" else None)
