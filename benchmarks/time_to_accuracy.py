"""Times the way from Omniglot's files to 98% at 5 ways and 1 shot, beside learn2learn and easyfsl.

    python -m benchmarks.time_to_accuracy FOLDER [maml] [metasgd] [protonet] [--device DEVICE]

FOLDER holds images_background and images_evaluation, unpacked. Our time is that of `prepare` and of `train`
with a recipe in quick/, from an empty cache, and the test classes are scored once. A rival is scored
on them as it trains, and stops as soon as it reaches 98% or our accuracy, or after PATIENCE times our time.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.accuracy_rivals import RIVALS
from benchmarks.commands import scratch
from benchmarks.harness import describe, sized
from benchmarks.processes import command, timed

TARGET, PATIENCE, EPISODES = 98.0, 5, sized(3000, 5)
RECIPES = Path(__file__).with_name("quick")


def ours(method: str, files: Path, device: str) -> tuple[float, float]:
    """Seconds and accuracy."""
    with scratch() as folder:
        data, run = folder / "data", folder / "run"
        settings = f"data.path={data}", f"run.dir={run}", f"device={device}", *sized([], ["train.steps=2"])
        untested = "eval.split=val", "eval.episodes=2"
        steps = [
            timed("prepare", "", "prepare", files, "--out", data),
            timed("train", "", "train", f"--config={RECIPES / method}.yaml", *settings, *untested),
        ]
        test = command("evaluate", run, "eval.split=test", f"eval.episodes={EPISODES}", "episode.queries=1")
        accuracy = json.loads(subprocess.check_output(test))["accuracy"]
    return sum(step.median_ms for step in steps) / 1e3, accuracy


def theirs(method: str, files: Path, device: str, ours_took: float, goal: float) -> tuple[float, float]:
    """Seconds, and the best accuracy until then."""
    words = map(str, (method, files, sized(ours_took / 2, 0), EPISODES, device))
    rival, best = [sys.executable, "-m", "benchmarks.accuracy_rivals", *words], 0.0
    with subprocess.Popen(rival, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            seconds, accuracy = map(float, line.split())
            print(f"{method}, the rival: {accuracy:.2f}% after {seconds:.0f} s", file=sys.stderr)
            if (best := max(best, accuracy)) >= goal or seconds >= sized(PATIENCE, 0) * ours_took:
                process.terminate()
                return seconds, best
    raise SystemExit(f"{RIVALS[method].__name__} failed: is it installed?")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", type=Path, metavar="FOLDER")
    parser.add_argument("methods", nargs="*", choices=RIVALS, metavar="METHOD")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    print(describe(options.device), end="\n\n")
    print("| method | ours | accuracy | rival | its time | its accuracy | ratio |")
    print("|---|--:|--:|---|--:|--:|--:|")
    for method in options.methods or RIVALS:
        took, accuracy = ours(method, options.files, options.device)
        goal = min(TARGET, accuracy)
        its_time, best = theirs(method, options.files, options.device, took, goal)
        ratio = f"{'over ' * (best < goal)}{its_time / took:.1f}x"
        rival = f"{RIVALS[method].__name__} | {its_time:.0f} s | {best:.2f}"
        print(f"| `{method}` | {took:.0f} s | {accuracy:.2f} | {rival} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
