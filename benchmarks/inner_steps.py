"""Draws the README's plot from the runs of `dist-msml reproduce mini-cpu`.

python -m benchmarks.inner_steps runs/mini-cpu > docs/inner-steps.svg
"""

import sys
from pathlib import Path

from dist_msml.reporting import plots
from dist_msml.runs.folder import RunFolder, read_json

LINES = {"queries-1shot": "with the queries (uneven)", "msml-1shot": "labelled images only"}


def main() -> None:
    lines = []
    for colour, name in zip(plots.colours(len(LINES)), LINES, strict=True):
        by_step = read_json(RunFolder(Path(sys.argv[1]) / name).results)["accuracy_by_step"]
        lines.append((colour, [(float(step), accuracy) for step, accuracy in by_step.items()]))
    print(
        plots.curves(lines, "inner step", "1-shot accuracy (%)", log_x=True, labels=list(LINES.values())),
        end="",
    )


if __name__ == "__main__":
    main()
