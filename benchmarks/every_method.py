"""Trains each method briefly on the built-in glyphs, on each engine, and carries on past a failure.

python -m benchmarks.every_method [PATTERN] [KEY=VALUE ...]
"""

import argparse
import sys
import tempfile
import traceback
from collections.abc import Iterator
from fnmatch import fnmatch

from benchmarks.harness import sized
from dist_msml.methods import METHODS
from dist_msml.settings.recipes import load_settings
from dist_msml.training.run import train

RECIPES = ("demo", "anil_omniglot", "metasgd_omniglot", "metasgd_paper", "fomaml_omniglot")
BRIEF: tuple[str, ...] = (
    *("data.path=synthetic", "wandb.mode=disabled", "pretrain.transfer_check=false"),
    *("train.steps=50", "train.tasks_per_step=4", "eval.episodes=50", "eval.val_episodes=20"),
)
PRETRAINED = (f"pretrain.epochs={sized(1, 0)}", "model.options.pools=3")
BRIEF += sized((), ("train.steps=1", "eval.episodes=4", "eval.val_episodes=2"))
ZERO = {stage: ("engine=deepspeed", f"deepspeed.zero_stage={stage}") for stage in (2, 3)}
VARIANTS = {
    "fp32": ("precision=fp32",),
    "micro-batches": ("train.micro_batch=8",),
    "use-queries": ("method.use_queries=true",),
    "zero-3": ZERO[3],
    "zero-3-offload": (*ZERO[3], "deepspeed.offload=true"),
}
WELL_ABOVE_CHANCE = sized(30.0, 0.0)


def cases() -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Each with its name, its recipe and further settings."""
    for recipe in RECIPES:
        own = PRETRAINED if recipe == "demo" else ()
        yield recipe, recipe, own
        yield f"{recipe}-zero-2", recipe, (*own, *ZERO[2])
    for name, settings in VARIANTS.items():
        yield name, "demo", (*PRETRAINED, *settings)
    for name in sorted(METHODS.keys() - {"msml", "metasgd"}):
        yield name, "demo", (*PRETRAINED, f"method.name={name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="PATTERN | KEY=VALUE")
    words, failures = parser.parse_args().words, 0
    overrides, patterns = [w for w in words if "=" in w], [w for w in words if "=" not in w] or ["*"]
    for name, recipe, settings in cases():
        if not any(fnmatch(name, pattern) for pattern in patterns):
            continue
        try:
            with tempfile.TemporaryDirectory() as folder:
                chosen = [*BRIEF, *settings, *overrides, f"run.dir={folder}"]
                accuracy = train(load_settings(recipe, chosen))["accuracy"]
        except Exception:
            traceback.print_exc()
            accuracy = float("nan")
        passed = accuracy > WELL_ABOVE_CHANCE
        failures += not passed
        print(f"{name}: {accuracy:.1f}%, {'passed' if passed else 'FAILED'}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
