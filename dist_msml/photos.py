"""What `fit` and `export` do, from Python."""

__lazy_modules__ = ["dist_msml.fitting.procedure", "dist_msml.reporting.mistakes"]

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from dist_msml.core.errors import UserError
from dist_msml.fitting.procedure import fit
from dist_msml.inference.classifier import Classifier, check_writable
from dist_msml.inference.labelled import Label, Labelled, by_class
from dist_msml.inference.opening import DEFAULT_RECIPE
from dist_msml.reporting.files import check_replaceable, write_signed
from dist_msml.reporting.mistakes import render_mistakes

SIGNATURE = "Written by dist-msml fit, which replaces it."


def fit_classifier(
    photos: Labelled,
    labels: Iterable[Label] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    start: str | Path = DEFAULT_RECIPE,
    settings: str | Sequence[str] = (),
    options: str | Sequence[str] = (),
    trust_code: bool = False,
) -> Classifier:
    """Fit a classifier to a folder of class folders, to {label: images}, or to images and their labels.

    `out` is where to save it, with its page of mistakes beside it. `start` is a run's folder, a recipe, a
    timm model or an earlier classifier's file. `settings` are KEY=VALUE. `options` say how to read a folder.
    """
    if path := Path(out).expanduser() if out else None:
        check_writable(path)
        check_replaceable([page_beside(path)], SIGNATURE)
    overrides = settings.split() if isinstance(settings, str) else settings
    fitted = fit(by_class(photos, labels, options), start, overrides, trust_code)
    if path:
        fitted.classifier.save(path)
        write_signed({page_beside(path): render_mistakes(fitted, path.name)}, SIGNATURE)
    return fitted.classifier


def page_beside(path: Path) -> Path:
    if path.suffix.lower() in (".html", ".yaml", ".yml"):
        raise UserError(f"a classifier is a safetensors file: call it {path.with_suffix('.safetensors')}")
    return path.with_suffix(".html")


def export_onnx(classifier: Classifier, out: str | os.PathLike[str]) -> None:
    """Write one ONNX file from pixels to probabilities, with the class names and the preprocessing in it."""
    from dist_msml.inference.onnx_file import write_onnx  # Training runs without ONNX.

    write_onnx(classifier, Path(out).expanduser())
