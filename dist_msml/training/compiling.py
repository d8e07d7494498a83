"""The `compile` setting."""

from dist_msml.core.errors import UserError
from dist_msml.methods import FeatureMethod, Method
from dist_msml.settings import Settings


def compile_backbone(method: Method, settings: Settings) -> None:
    """Have the backbone compiled at its first use. The names of its weights stay as they are."""
    if settings.compile == "none":
        return
    if not isinstance(method, FeatureMethod):
        raise UserError(
            f"compile={settings.compile} needs a method that adapts the head alone: "
            "a compiled backbone can neither take each task's weights nor be differentiated twice"
        )
    _ = method.backbone.activation_bytes  # measured now, by hooks that must not be compiled in
    method.backbone.net.compile(mode="reduce-overhead" if settings.compile == "graphs" else None)
