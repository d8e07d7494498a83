"""The Python API: `load` a run, `adapt` it to labelled images, and `predict`."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dist_msml.core.errors import UserError
from dist_msml.core.plugins import is_plugin
from dist_msml.core.tensor_file import load_tensors, save_tensors
from dist_msml.core.world import single_process
from dist_msml.data.pool import to_device
from dist_msml.evaluation.features import images_at_once
from dist_msml.evaluation.runner import TaskRunner
from dist_msml.evaluation.scoring import NotFiniteError
from dist_msml.inference.balanced import BalancedTasks, balanced_tasks, most_images
from dist_msml.inference.fitted_head import FittedHead
from dist_msml.inference.inputs import Picture, as_list, read_pictures
from dist_msml.inference.labelled import Label, Labelled, by_class, flattened, refuse, require_two
from dist_msml.inference.opening import ANYWHERE, open_method
from dist_msml.methods import Method, build_method, resolve
from dist_msml.models.statistics import freeze_statistics
from dist_msml.runs.migration import upgraded_names
from dist_msml.runs.trained import portable
from dist_msml.settings import Settings
from dist_msml.settings.migration import upgraded
from dist_msml.settings.recipes import overridden
from dist_msml.settings.values import to_values

Unreadable = Callable[[str], object]


class Prediction(NamedTuple):
    label: Label | None
    probability: float


class Fit(NamedTuple):
    """What `fit` adds to a classifier: its head, and enough of each image to fit again with more."""

    tensors: dict[str, Tensor]
    names: list[str]
    estimate: dict[str, Any]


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
        self, support: Labelled, labels: Iterable[Label] | None = None, *, options: str | Sequence[str] = ()
    ) -> "Classifier":
        """Learn from a folder of class folders, from {label: images}, or from images and their labels.

        `options` say how to read a folder, as on the command line: "--label-column breed".
        """
        classes = by_class(support, labels, options)
        require_two(list(classes))
        pictures, counts = flattened(classes)
        learner, faults = self, list[str]()
        if self.runner.head is not None and not self.runner.on_features:
            learner = self.with_statistics(pictures, counts)
        decoded = read_pictures(pictures, self.settings.data, faults.append)
        inputs = [part for _, part in learner.inputs(decoded, len(pictures), "support")]
        refuse(faults)
        return Classifier(learner, list(classes), counts, torch.cat(inputs))

    def inputs(
        self, decoded: Iterator[tuple[int, np.ndarray]], count: int, name: str
    ) -> Iterator[tuple[list[int], Tensor]]:
        """In batches, the places of some decoded pictures and what the method takes: features, or pixels."""
        world, backbone = self.world, self.method.backbone
        with world.progress(name, count, "image", quiet=True) as bar:
            while batch := list(islice(decoded, images_at_once(backbone, world))):
                with world.arithmetic():  # not across the yield, where the caller's code runs
                    part = self.runner.encode(to_device(np.stack([row for _, row in batch]), world.device))
                bar.update(len(batch))
                yield [place for place, _ in batch], part

    def with_statistics(self, pictures: Sequence[Picture], counts: np.ndarray) -> "Learner":
        """A copy that keeps the support's statistics, so that no query needs the support images again."""
        most = max(len(counts), most_images(self.method))
        rows = balanced_tasks(counts, most).swapaxes(1, 2).ravel()[: most - most % len(counts)]
        faults: list[str] = []
        decoded = list(read_pictures((pictures[row] for row in rows), self.settings.data, faults.append))
        refuse(faults)
        method = copy.deepcopy(self.method)
        images = to_device(np.stack([pixels for _, pixels in decoded]), self.world.device)
        with self.world.arithmetic():
            freeze_statistics(method.backbone, self.runner.transform(images))
        return Learner(method, self.settings)


class Classifier:
    """A learner with its support set. An image's prediction never depends on the other images in a call."""

    def __init__(
        self,
        learner: Learner,
        classes: list[Label],
        counts: np.ndarray,
        support: Tensor,
        fit: Fit | None = None,
    ) -> None:
        #: The labels, in the order of the columns of `probabilities`, and how many images each had.
        self.classes, self.shots = classes, counts.tolist()
        #: From `fit_classifier`: what cross-validation found, as the `fit` command prints it.
        self.estimate = fit.estimate if fit else None
        self.learner, self.support, self.fit = learner, support, fit
        device = learner.world.device
        self.head: FittedHead | BalancedTasks
        if fit:
            tensors = {name: fit.tensors[name].to(device) for name in FittedHead.TENSORS}
            self.head = FittedHead(learner.method, **tensors)
        else:
            with learner.world.arithmetic():
                self.head = BalancedTasks(learner.runner, support.to(device), counts)

    def predict(self, images: Picture | Iterable[Picture], *, unknown: bool = False) -> list[Prediction]:
        """The likeliest label of each image. With `unknown`, it is None where no class fits."""
        least = self.threshold() if unknown else -math.inf
        return [self.likeliest(logits, least) for logits in self._logits(images)]

    def probabilities(self, images: Picture | Iterable[Picture]) -> np.ndarray:
        """[images, classes]. Raises a UserError that names the images that cannot be read."""
        return self._logits(images).softmax(-1).numpy()

    def threshold(self) -> float:
        """The largest logit of about 95% of the images of the known classes reaches this."""
        if not self.fit:
            raise UserError(
                "only a classifier that `dist-msml fit` made can tell an image of an unknown class"
            )
        if math.isnan(threshold := float(self.fit.tensors["threshold"])):
            raise UserError(
                "this classifier had too few images to hold out, so it cannot tell an image of an unknown "
                "class. Fit it with two or more different images of each class, and eight or more in all."
            )
        return threshold

    def likeliest(self, logits: Tensor, least: float = -math.inf) -> Prediction:
        label = self.classes[int(logits.argmax())] if logits.max() >= least else None
        return Prediction(label, float(logits.softmax(-1).max()))

    def _logits(self, images: Picture | Iterable[Picture]) -> Tensor:
        faults: list[str] = []
        rows = [row for _, row in self.stream(as_list(images), faults.append)]
        refuse(faults)
        return torch.stack(rows) if rows else torch.empty(0, len(self.classes))

    def stream(self, images: Sequence[Picture], unreadable: Unreadable) -> Iterator[tuple[int, Tensor]]:
        """Each readable image's place and logits. `unreadable` gets a message for each other one."""
        places: list[int] = []
        parts: list[Tensor] = []
        decoded = read_pictures(images, self.learner.settings.data, unreadable, direct=bool(self.fit))
        for more, part in self.learner.inputs(decoded, len(images), "predict"):
            places, parts = places + more, [*parts, part]
            if len(places) >= self.head.chunk:
                yield from zip(places, self._classify(parts), strict=True)
                places, parts = [], []
        if places:
            yield from zip(places, self._classify(parts), strict=True)

    def _classify(self, parts: list[Tensor]) -> Tensor:
        with self.learner.world.arithmetic():
            logits = torch.cat([self.head.logits(q) for q in torch.cat(parts).split(self.head.chunk)]).cpu()
        if not logits.softmax(-1).isfinite().all():
            method, bf16 = self.learner.method, self.learner.world.bf16
            raise NotFiniteError("the inner loop diverged on these images", method, bf16)
        return logits

    def save(self, path: str | Path) -> None:
        """Write one safetensors file with all that `load` needs: neither the run nor the images."""
        path, method, settings = Path(path), self.learner.method, self.learner.settings
        check_writable(path)
        values = to_values(settings) | {
            "model.norm": method.backbone.norm,
            "episode.ways": method.fixed_ways or settings.episode.ways,
        }
        local = ("run.", "wandb.", "deepspeed.", "pretrain.", "data.path", "model.weights")
        values = {key: value for key, value in values.items() if not key.startswith(local)}
        facts = {"kind": "classifier", "classes": self.classes, "shots": self.shots, "settings": values}
        facts["seen_classes"] = method.backbone.seen_classes
        tensors = method.state_dict(prefix="method.") | {"support": self.support}
        if self.fit:
            facts |= {"names": self.fit.names, "estimate": self.fit.estimate}
            tensors |= {f"fit.{name}": value for name, value in self.fit.tensors.items()}
        save_tensors(path, tensors, facts)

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
        method.backbone.seen_classes = facts.get("seen_classes", [])
        own = {name.removeprefix("fit."): tensors.pop(name) for name in list(tensors) if name[:4] == "fit."}
        fit = Fit(own, facts["names"], facts["estimate"]) if own else None
        if fit and support.shape[1] > method.backbone.features:
            method.backbone.net.returns_detail = True  # type: ignore[assignment]
        weights = {name.removeprefix("method."): value for name, value in tensors.items()}
        try:
            method.load_state_dict(upgraded_names(weights, method))
        except RuntimeError as error:
            raise UserError(f"the weights in {path} do not fit this code: {error}") from None
        return cls(Learner(method, settings), facts["classes"], np.array(facts["shots"]), support, fit)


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
