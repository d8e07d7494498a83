"""`dist-msml COMMAND ...` is `python -m dist_msml.COMMAND ...`."""

import argparse
import sys
from importlib import import_module

COMMANDS = {
    "prepare": "turn images into shards",
    "train": "pretrain, meta-train and test",
    "evaluate": "score a finished run again",
    "compare": "tune and test several methods on the same episodes, in one table",
    "fit": "make a classifier from labelled images, and estimate its accuracy",
    "predict": "classify images",
    "export": "write a classifier as an ONNX file",
    "report": "show runs in one HTML page",
    "reproduce": "make a table of results, beside the published ones",
    "keys": "list the settings, with their defaults and meanings",
    "scripts": "write out the SLURM scripts and the W&B sweeps",
    "doctor": "check this machine and the kernels on it",
}


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="dist-msml", description="Few-shot image classification by meta-learning."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    import_module(f"dist_msml.{parser.parse_args(words[:1]).command}").main(words[1:])
