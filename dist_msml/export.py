"""Write a classifier from `fit` as one ONNX file, from pixels to probabilities."""

__lazy_modules__ = ["dist_msml.inference.classifier", "dist_msml.photos"]

import argparse
from pathlib import Path

from dist_msml.core.errors import reported_errors, say
from dist_msml.core.process import tune_process
from dist_msml.inference.classifier import Classifier
from dist_msml.photos import export_onnx


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="dist-msml export", description=__doc__, allow_abbrev=False)
    parser.add_argument("file", metavar="FILE", type=Path, help="a classifier that `fit` wrote")
    parser.add_argument("--onnx", metavar="OUT", type=Path, required=True, help="the file to write")
    parser.add_argument(
        "--trust-code", action="store_true", help="let the classifier import its own backbone"
    )
    arguments = parser.parse_args(argv)
    tune_process()
    with reported_errors():
        export_onnx(
            Classifier.load(arguments.file, device="cpu", trust_code=arguments.trust_code), arguments.onnx
        )
        say(f"ONNX: {arguments.onnx}")


if __name__ == "__main__":
    main()
