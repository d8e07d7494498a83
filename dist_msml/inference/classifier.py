"""The Python API: `load` a run, `adapt` it to labelled images, and `predict`."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dist_msml.core.errors import UserError, some
from dist_msml.core.plugins import is_plugin
from dist_msml.core.tensor_file import load_tensors, save_tensors
from dist_msml.core.world import single_process
from dist_msml.data.pool import to_device
from dist_msml.evaluation.features import images_at_once
from dist_msml.evaluation.runner import TaskRunner
from dist_msml.evaluation.scoring import NotFiniteError
from dist_msml.importers.support import read_with_options
from dist_msml.inference.balanced import BalancedTasks, balanced_tasks, most_images
from dist_msml.inference.inputs import Picture, as_list, read_pictures
from dist_msml.inference.opening import ANYWHERE, open_method
from dist_msml.methods import Method, build_method, resolve
from dist_msml.models.statistics import freeze_statistics
from dist_msml.runs.migration import upgraded_names
from dist_msml.runs.trained import portable
from dist_msml.settings import Settings
from dist_msml.settings.migration import upgraded
from dist_msml.settings.recipes import overridden
from dist_msml.settings.values import to_values

Label = str | int
Unreadable = Callable[[str], object]


class Prediction(NamedTuple):
    label: Label
    probability: float


def load(source: str | Path, *overrides: str) -> "Learner":
    """Open a run's folder, or a recipe or timm model with pretrained weights. Overrides are KEY=VALUE."""
    return Learner(*open_method(source, overrides))


class Learner:
    """A trained method, ready to meet new classes. Adapting leaves it as it is."""

    def __init__(self, method: Method, settings: Settings) -> None:
        self.world = single_process(settings)
        self.method, self.settings = method.to(self.world.device).eval(), settings
        if method.backbone.norm == "batch":  # the queries' own statistics would tie them to each other
            method.backbone.norm = "support"
        method.keep_queries_apart()
        self.runner = TaskRunner(method, settings.data, self.world)

    def adapt(
        self,
        support: str | Path | Mapping[Label, Iterable[Picture]] | Iterable[Picture],
        labels: Iterable[Label] | None = None,
        *,
        options: str | Sequence[str] = (),
    ) -> "Classifier":
        """Learn from a folder of class folders, from {label: images}, or from images and their labels.

        `options` say how to read a folder, as on the command line: "--label-column breed".
        """
        if isinstance(support, str | os.PathLike) and labels is None:
            support = read_with_options(Path(support).expanduser(), options)
        elif options:
            raise UserError("options say how to read a folder, and these images have their labels")
        classes = _by_class(support, labels)
        pictures = [picture for images in classes.values() for picture in images]
        counts = np.array([len(images) for images in classes.values()])
        learner, faults = self, list[str]()
        if self.runner.head is not None and not self.runner.on_features:
            learner = self._with_statistics(pictures, counts)
        inputs = [part for _, part in learner.inputs(pictures, faults.append, "support")]
        _refuse(faults)
        return Classifier(learner, list(classes), counts, torch.cat(inputs))

    def inputs(
        self, pictures: Sequence[Picture], unreadable: Unreadable, name: str
    ) -> Iterator[tuple[list[int], Tensor]]:
        """In batches, the places of the readable pictures and what the method takes: features, or pixels."""
        world, backbone = self.world, self.method.backbone
        decoded = read_pictures(pictures, self.settings.data, unreadable)
        with world.progress(name, len(pictures), "image", quiet=True) as bar:
            while batch := list(islice(decoded, images_at_once(backbone, world))):
                with world.arithmetic():  # not across the yield, where the caller's code runs
                    part = self.runner.encode(to_device(np.stack([row for _, row in batch]), world.device))
                bar.update(len(batch))
                yield [place for place, _ in batch], part

    def _with_statistics(self, pictures: Sequence[Picture], counts: np.ndarray) -> "Learner":
        """A copy that keeps the support's statistics, so that no query needs the support images again."""
        most = max(len(counts), most_images(self.method))
        rows = balanced_tasks(counts, most).swapaxes(1, 2).ravel()[: most - most % len(counts)]
        faults: list[str] = []
        decoded = list(read_pictures((pictures[row] for row in rows), self.settings.data, faults.append))
        _refuse(faults)
        method = copy.deepcopy(self.method)
        images = to_device(np.stack([pixels for _, pixels in decoded]), self.world.device)
        with self.world.arithmetic():
            freeze_statistics(method.backbone, self.runner.transform(images))
        return Learner(method, self.settings)


class Classifier:
    """A learner with its support set. An image's prediction never depends on the other images in a call."""

    def __init__(self, learner: Learner, classes: list[Label], counts: np.ndarray, support: Tensor) -> None:
        #: The labels, in the order of the columns of `probabilities`, and how many images each had.
        self.classes, self.shots = classes, counts.tolist()
        self._learner = learner
        with learner.world.arithmetic():
            self._tasks = BalancedTasks(learner.runner, support.to(learner.world.device), counts)

    def predict(self, images: Picture | Iterable[Picture]) -> list[Prediction]:
        """The likeliest label of each image."""
        return [self.likeliest(row) for row in self.probabilities(images)]

    def probabilities(self, images: Picture | Iterable[Picture]) -> np.ndarray:
        """[images, classes]. Raises a UserError that names the images that cannot be read."""
        faults: list[str] = []
        rows = [row for _, row in self.stream(as_list(images), faults.append)]
        _refuse(faults)
        return np.array(rows, np.float32).reshape(-1, len(self.classes))

    def likeliest(self, probabilities: np.ndarray) -> Prediction:
        return Prediction(self.classes[probabilities.argmax()], float(probabilities.max()))

    def stream(self, images: Sequence[Picture], unreadable: Unreadable) -> Iterator[tuple[int, np.ndarray]]:
        """Each readable image's place and probabilities. `unreadable` gets a message for each other one."""
        places: list[int] = []
        parts: list[Tensor] = []
        for more, part in self._learner.inputs(images, unreadable, "predict"):
            places, parts = places + more, [*parts, part]
            if len(places) >= self._tasks.chunk:
                yield from zip(places, self._classify(parts), strict=True)
                places, parts = [], []
        if places:
            yield from zip(places, self._classify(parts), strict=True)

    def _classify(self, parts: list[Tensor]) -> np.ndarray:
        with self._learner.world.arithmetic():
            logits = torch.cat([self._tasks.logits(q) for q in torch.cat(parts).split(self._tasks.chunk)])
        probabilities = logits.softmax(-1).cpu().numpy()
        if not np.isfinite(probabilities).all():
            method, bf16 = self._learner.method, self._learner.world.bf16
            raise NotFiniteError("the inner loop diverged on these images", method, bf16)
        return probabilities

    def save(self, path: str | Path) -> None:
        """Write one safetensors file with all that `load` needs: neither the run nor the images."""
        path, method, settings = Path(path), self._learner.method, self._learner.settings
        check_writable(path)
        values = to_values(settings) | {
            "model.norm": method.backbone.norm,
            "episode.ways": method.fixed_ways or settings.episode.ways,
        }
        local = ("run.", "wandb.", "deepspeed.", "pretrain.", "data.path", "model.weights")
        values = {key: value for key, value in values.items() if not key.startswith(local)}
        facts = {"kind": "classifier", "classes": self.classes, "shots": self.shots, "settings": values}
        save_tensors(path, method.state_dict(prefix="method.") | {"support": self._tasks.support}, facts)

    @classmethod
    def load(cls, path: str | Path, *, device: str = "auto", trust_code: bool = False) -> Self:
        """Read what `save` wrote. A user's own method or backbone is imported only with `trust_code`."""
        tensors, facts = load_tensors(Path(path))
        if facts.get("kind") != "classifier":
            raise UserError(f"{path} is not a saved classifier; for a run, give its folder and a support set")
        settings = overridden(portable(upgraded(facts["settings"], path)), [*ANYWHERE, f"device={device}"])
        code = [name for name in (settings.method.name, settings.model.backbone) if is_plugin(name)]
        if code and not trust_code:
            raise UserError(
                f"{path} would run the code in {' and '.join(code)}. "
                "If you trust it, pass --trust-code, or trust_code=True in Python."
            )
        settings = resolve(settings)
        method, support = build_method(settings, pretrained=False), tensors.pop("support")
        weights = {name.removeprefix("method."): value for name, value in tensors.items()}
        try:
            method.load_state_dict(upgraded_names(weights, method))
        except RuntimeError as error:
            raise UserError(f"the weights in {path} do not fit this code: {error}") from None
        return cls(Learner(method, settings), facts["classes"], np.array(facts["shots"]), support)


def check_writable(path: Path) -> None:
    """A classifier replaces another classifier, and no other file."""
    if not path.parent.is_dir():
        raise UserError(f"cannot save {path}: there is no folder {path.parent}")
    try:
        if not path.exists() or (path.is_file() and load_tensors(path)[1].get("kind") == "classifier"):
            return
    except UserError:
        pass
    raise UserError(f"{path} exists and is not a saved classifier: choose another name")


def _by_class(support: Picture, labels: Iterable[Label] | None) -> dict[Label, list[Picture]]:
    if labels is not None:
        images, names = as_list(support), list(labels)
        if len(images) != len(names):
            raise UserError(f"there are {len(images)} images and {len(names)} labels")
        groups = [(label, [image]) for label, image in zip(names, images, strict=True)]
    elif isinstance(support, Mapping):
        groups = [(label, as_list(images)) for label, images in support.items()]
    else:
        raise UserError("give a label for each image, a mapping from labels to images, or a folder")
    classes: dict[Label, list[Picture]] = {}
    for label, images in groups:
        label = label.item() if isinstance(label, np.generic | Tensor) else label
        if not isinstance(label, str | int):
            raise UserError(f"a label is text or an integer, not {label!r}")
        classes.setdefault(label, []).extend(images)
    if empty := [repr(label) for label, images in classes.items() if not images]:
        raise UserError(f"there are no images of {some(empty)}: every class needs at least one")
    if len(classes) < 2:
        raise UserError(f"a classifier needs at least 2 classes; found {some(map(repr, classes)) or 'none'}")
    return classes


def _refuse(faults: list[str]) -> None:
    if faults:
        raise UserError(some(dict.fromkeys(faults), 20, "\n"))
