"""A classifier as one ONNX file, from pixels to probabilities."""

import json
import logging
import warnings
from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from dist_msml.core.borrowed import borrowed
from dist_msml.core.errors import UserError
from dist_msml.core.files import atomic_path
from dist_msml.inference.classifier import Classifier
from dist_msml.inference.fitted_head import FittedHead
from dist_msml.models import winograd

PRODUCER, FORMAT_VERSION = "dist-msml", 1


class _Whole(nn.Module):
    def __init__(self, classifier: Classifier, head: FittedHead) -> None:
        super().__init__()
        self.method, self.transform, self.head = head.method, classifier.learner.runner.transform, head

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.head.logits(self.method.backbone(self.transform(pixels)))
        return logits.softmax(-1), ~(logits.amax(-1) < self.head.threshold)


def write_onnx(classifier: Classifier, path: Path) -> None:
    if not isinstance(head := classifier.head, FittedHead):
        raise UserError(
            "only a classifier that `dist-msml fit` made can be exported. "
            "`dist-msml fit PHOTOS --from THIS_FILE --out NEW_FILE` makes one of it."
        )
    _check_replaceable(path)
    learner, data = classifier.learner, classifier.learner.settings.data
    assert data.resize
    example = torch.zeros(
        2, data.resize, data.resize, data.channels, dtype=torch.uint8, device=learner.world.device
    )
    with (
        borrowed(logging.getLogger("torch.onnx"), "level", logging.ERROR),
        borrowed(winograd, "suits", lambda *_, **__: False),  # a runtime has its own convolutions
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
    ):
        try:
            program = torch.onnx.export(
                _Whole(classifier, head).eval(),
                (example,),
                input_names=["pixels"],
                output_names=["probabilities", "known"],
                dynamic_shapes=({0: "images"},),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise UserError(f"{learner.settings.model.backbone} cannot be exported: {cause}") from None
    assert program
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    model.producer_name = PRODUCER
    preprocessing = {"crop": "centre square", "size": data.resize, "interpolation": data.interpolation}
    preprocessing |= {
        "mode": "RGB" if data.channels == 3 else "L",
        "layout": "uint8 [images, size, size, channels]",
    }
    facts = {"format_version": FORMAT_VERSION, "classes": classifier.classes, "preprocessing": preprocessing}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in facts.items()})
    with atomic_path(path) as scratch:
        scratch.write_bytes(model.SerializeToString())


def _check_replaceable(path: Path) -> None:
    if not path.parent.is_dir():
        raise UserError(f"cannot write {path}: there is no folder {path.parent}")
    try:
        if not path.exists() or onnx.load_from_string(path.read_bytes()).producer_name == PRODUCER:
            return
    except DecodeError:
        pass
    raise UserError(f"{path} exists and is not from an earlier export: choose another name")
