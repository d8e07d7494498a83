"""Copy a run folder's settings, metrics and result to Weights & Biases."""

__lazy_modules__ = ["wandb"]

import argparse
import json
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import wandb

from dist_msml.core.errors import reported_errors
from dist_msml.core.files import write_text
from dist_msml.runs.folder import RunFolder, read_json
from dist_msml.settings import Settings, WandbSettings
from dist_msml.settings.values import to_values
from dist_msml.training.tracker import PATIENCE

POLL_SECONDS = 2
CONNECT_SECONDS = 20


class Mirror:
    """Line n of metrics.jsonl is W&B's step n, so a resumed run sends just what the server lacks.

    An offline run cannot be resumed: each start records the whole history anew, under the same id.
    """

    def __init__(self, folder: RunFolder, mode: str, tell: Callable[[str], object]) -> None:
        self.folder, self.run = folder, _start(folder, mode, tell)
        self.offset, self.line, self.known = 0, 0, self.run.step
        for group in ("pretrain", "train", "val", "inner"):
            self.run.define_metric(f"{group}/*", step_metric=f"{group}/step")

    def catch_up(self) -> None:
        with self.folder.metrics.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._log(_flat_row(json.loads(line)))
                self.offset += len(line)

    def finish(self, outcome: str) -> None:
        self.catch_up()
        if self.folder.results.exists():
            self._log_results(read_json(self.folder.results))
        elif outcome == "stopped" and not self.run.sweep_id:
            self.run.mark_preempting()  # a sweep would hand the trial out again, while its job resumes it too
        self.run.finish(exit_code=int(not self.folder.results.exists()))

    def _log_results(self, results: dict[str, Any]) -> None:
        for step, accuracy in results.pop("accuracy_by_step").items():
            self._log({"inner/step": int(step), "inner/accuracy": accuracy})
        # The split is in the name, so that a sweep of final/val_accuracy cannot be given a test metric.
        final = {f"final/{results['split']}_{key}": results[key] for key in ("accuracy", "ci95")}
        self.run.log(final)
        self.run.summary.update({f"results/{key}": value for key, value in results.items()})

    def _log(self, row: dict[str, Any]) -> None:
        if self.line >= self.known:
            self.run.log(row, step=self.line, commit=True)
        self.line += 1


def _flat_row(row: dict[str, Any]) -> dict[str, Any]:
    phase, curve = row.pop("phase"), row.pop("accuracy_by_step", {})
    row |= {f"accuracy_after_{step}": accuracy for step, accuracy in curve.items()}
    return {f"{phase}/{key}": value for key, value in row.items()}


def _start(folder: RunFolder, mode: str, tell: Callable[[str], object]) -> Any:
    options = _options(folder.settings(), folder)
    wanted = wandb.setup().settings.mode if mode == "auto" else mode
    if wanted == "online":
        try:
            if wandb.login(prompt=False, verify=False):
                run = wandb.init(mode="online", resume="allow", **options)
                tell(f"W&B: {run.url}")
                return run
            if "online" in (mode, os.environ.get("WANDB_MODE")):
                tell("W&B records offline, because it has no key: run `wandb login`.")
        except Exception as error:
            tell(f"W&B records offline, because it could not connect: {error}")
            wandb.teardown()
    return wandb.init(mode="disabled" if wanted == "disabled" else "offline", **options)


def _options(settings: Settings, folder: RunFolder) -> dict[str, Any]:
    kept = folder.path / "wandb" / "id"
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        write_text(kept, os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex())
    own_project = settings.wandb.project != WandbSettings().project or "WANDB_PROJECT" not in os.environ
    return {
        "id": kept.read_text().strip(),
        "name": os.environ.get("WANDB_NAME") or folder.path.resolve().name,
        "dir": folder.path,
        "project": settings.wandb.project if own_project else None,
        "entity": settings.wandb.entity,
        "group": settings.wandb.group,
        "config": to_values(settings),
        "allow_val_change": True,  # the engine or the data's path may differ after a resume
        "settings": wandb.Settings(
            console="off",
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", CONNECT_SECONDS)),
            x_stats_pid=os.getppid(),
        ),
    }


def follow(folder: RunFolder) -> None:
    """Mirror a running job, which ends by writing its outcome to standard input, or by dying."""
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    # What is ours to say goes to standard output, and all that W&B says to standard error.
    console = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    threading.Thread(target=_end_with_job, daemon=True).start()
    mirror = Mirror(folder, folder.settings().wandb.mode, lambda message: print(message, file=console))
    while not select.select([0], [], [], POLL_SECONDS)[0]:
        mirror.catch_up()
    mirror.finish(sys.stdin.read())


def _end_with_job() -> None:
    """A job that is killed cannot end a W&B that hangs."""
    select.select([0], [], [])
    threading.Event().wait(max(PATIENCE.values()))
    os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dist_msml.training.wandb_mirror", description=__doc__)
    parser.add_argument("run", metavar="RUN_DIR", type=RunFolder)
    parser.add_argument("--follow", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with reported_errors():
        if arguments.follow:
            follow(arguments.run)
        else:
            arguments.run.require_finished()
            Mirror(arguments.run, "online", print).finish("finished")


if __name__ == "__main__":
    main()
