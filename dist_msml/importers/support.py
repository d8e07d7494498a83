"""The labelled images that a classifier is adapted to."""

from pathlib import Path

from dist_msml.core.errors import UserError, some
from dist_msml.core.folders import is_litter, is_prepared
from dist_msml.data.images import find_images


def read_support(folder: Path) -> dict[str, list[Path]]:
    """The images of each innermost folder, named by its path in `folder`, as `prepare` names classes."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder: the labelled images lie in a folder for each class")
    classes: dict[str, list[Path]] = {}
    for path in find_images(folder):
        classes.setdefault(path.parent.relative_to(folder).as_posix(), []).append(path)
    if loose := classes.get("."):
        raise UserError(
            f"{folder} has images in no class's folder: {some(path.name for path in loose)}. "
            "Put each labelled image in a folder named after its class."
        )
    for name in classes:
        if outer := next((parent for parent in Path(name).parents if parent.as_posix() in classes), None):
            raise UserError(
                f"{folder / outer} holds images, and so does {folder / name}: which is the class?"
            )
    filled = {Path(name).parts[0] for name in classes}
    inner = (path for path in sorted(folder.iterdir()) if path.is_dir() and not is_litter(path.name))
    if empty := [path for path in inner if path.name not in filled and not is_prepared(path)]:
        raise UserError(f"there are no images in {some(empty)}: every class needs at least one")
    return classes
