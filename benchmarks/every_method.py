"""Trains each method briefly on each engine, on the built-in glyphs, and carries on past a failure.

python -m benchmarks.every_method
"""

import itertools
import sys
import tempfile
import traceback

from dist_msml.settings.recipes import load_settings
from dist_msml.training.run import train

RECIPES = (
    "demo",
    "anil_omniglot",
    "protonet_omniglot",
    "metasgd_omniglot",
    "metasgd_paper",
    "fomaml_omniglot",
)
BRIEF = (
    "data.path=synthetic",
    "train.steps=20",
    "train.tasks_per_step=4",
    "eval.episodes=50",
    "eval.val_episodes=20",
)
WELL_ABOVE_CHANCE = 30.0


def main() -> None:
    failures = 0
    for engine, recipe in itertools.product(("ddp", "deepspeed"), RECIPES):
        settings = [*BRIEF, f"engine={engine}", f"deepspeed.zero_stage={2 * (engine == 'deepspeed')}"]
        settings += ["wandb.mode=disabled", f"pretrain.epochs={int(recipe == 'demo')}"]
        try:
            with tempfile.TemporaryDirectory() as folder:
                accuracy = train(load_settings(recipe, [*settings, f"run.dir={folder}"]))["accuracy"]
        except Exception:
            traceback.print_exc()
            accuracy = float("nan")
        passed = accuracy > WELL_ABOVE_CHANCE
        failures += not passed
        print(f"{recipe} on {engine}: {accuracy:.1f}%, {'passed' if passed else 'FAILED'}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
