"""Finds the method that a user means: a run's, a recipe's, or the default head on a pretrained backbone."""

from collections.abc import Sequence
from pathlib import Path

from dist_msml.core.errors import UserError
from dist_msml.core.world import single_process
from dist_msml.evaluation.fitting import fitted
from dist_msml.methods import Method, build_method, resolve
from dist_msml.models import preprocessing
from dist_msml.runs.trained import load_trained
from dist_msml.settings import Settings
from dist_msml.settings.recipes import load_settings, recipe_names

DEFAULT_RECIPE = "dinov2"
# The run may come from another machine. In bf16 an image's features would change with the batch's size.
ANYWHERE = ("device=auto", "precision=fp32")


def is_saved_classifier(source: str | Path) -> bool:
    path = Path(source).expanduser()
    return path.suffix not in (".yaml", ".yml") and (path.is_file() or path.suffix == ".safetensors")


def device_alone(source: str | Path, overrides: Sequence[str]) -> str:
    """The one setting that a saved classifier takes."""
    if other := [word for word in overrides if not word.startswith("device=")]:
        raise UserError(
            f"{other[0]}: {source} is taken for a saved classifier, which has its settings already"
        )
    return overrides[-1].removeprefix("device=") if overrides else "auto"


def open_method(source: str | Path, overrides: Sequence[str]) -> tuple[Method, Settings]:
    overrides, name, path = [*ANYWHERE, *overrides], str(source), Path(source).expanduser()
    is_recipe = name in recipe_names() and not (path / "config.yaml").is_file()
    if path.is_dir() and not is_recipe:
        run = load_trained(path, overrides)
        world = single_process(run.settings)
        with world.arithmetic():
            method = fitted(run, world).method
        method.backbone.seen_classes = run.provenance.classes
        return method, run.settings
    if is_recipe or path.suffix in (".yaml", ".yml"):
        settings = load_settings(name if is_recipe else path, overrides)
    elif path.exists() or ("/" in name and ":" not in name):
        raise UserError(f"there is no run folder {name}")
    else:
        settings = _backbone_alone(name, overrides)
    settings = resolve(settings)
    method = build_method(settings)
    if not method.backbone.outside_data:
        raise UserError(
            f"{name} has no pretrained weights, so its predictions would be noise. "
            f"Train it and give the run's folder, or predict with {DEFAULT_RECIPE}."
        )
    return method, settings


def _backbone_alone(name: str, overrides: Sequence[str]) -> Settings:
    usual = load_settings(DEFAULT_RECIPE).model.backbone
    own_size = [] if name.removeprefix("timm:") in (usual, usual.partition(".")[0]) else ["data.size=null"]
    settings = load_settings(DEFAULT_RECIPE, [f"model.backbone={name}", *own_size, *overrides])
    try:
        preprocessing(settings.model, settings.data)
    except UserError as error:
        recipes = ", ".join(recipe_names())
        raise UserError(f"{name} is no run folder and no recipe ({recipes}), and {error}") from None
    return settings
