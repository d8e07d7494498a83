"""Makes a run longer, so that it ends as one that was that long from the start.

The folder holds a run that can be resumed after each step here, so the job may be killed at any moment.
"""

import glob
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

from dist_msml.core.errors import UserError, say
from dist_msml.core.files import atomic_path
from dist_msml.runs.checkpoint import Checkpoint, Progress
from dist_msml.runs.folder import RunFolder, only_lengthens, read_json
from dist_msml.settings import PretrainSettings, Settings
from dist_msml.training.plan import Plan

#: The schedules whose learning rate at a step does not depend on the number of steps.
OPEN_ENDED = ("constant", "step")
START_ANEW = "Train the longer run in another run.dir."


def keep_pretraining(folder: RunFolder, pretrain: PretrainSettings) -> None:
    """Meta-training replaces the checkpoint, and with it pretraining's classifier and optimizer."""
    if pretrain.schedule in OPEN_ENDED:
        _copy(folder.checkpoint, folder.pretraining)


def extended(plan: Plan, folder: RunFolder, checkpoint: Checkpoint) -> Checkpoint:
    """Where the plan is for a longer run than the folder's, reopen that run. Return where to go on from."""
    settings, progress = plan.settings, checkpoint.progress
    if not (changed := folder.changes(settings)):
        return checkpoint
    before = folder.settings()
    if obstacle := _obstacle(folder, before, settings, progress):
        raise folder.refusal(changed, obstacle)
    say(f"Extending the run: {', '.join(f'{key} from {a} to {b}' for key, (a, b) in changed.items())}.")
    rewinds = "pretrain.epochs" in changed and progress.phase == "train"
    if rewinds:
        checkpoint = Checkpoint.load(folder.pretraining)
    elif progress.best_step == progress.step and progress.step % settings.eval.val_every:
        say(f"Step {progress.step}, which the shorter run chose, stays among the checkpoints to choose from.")
    if folder.results.exists() or (rewinds and not plan.named_by_settings):
        say(f"The shorter run is kept in {_set_aside(folder, before)}.")
    # W&B cannot take back what it was sent, so the longer run gets an id of its own there.
    for file in (folder.results, folder.model, folder.episodes, folder.sample, folder.path / "wandb" / "id"):
        file.unlink(missing_ok=True)
    if rewinds:
        _copy(folder.pretraining, folder.checkpoint)
        folder.pretrained.unlink(missing_ok=True)
    return checkpoint


def adopt_shorter_run(plan: Plan, folder: RunFolder, reused_hash: str | None) -> None:
    """A folder that is named by its settings starts as a copy of the longest finished run that it extends."""
    settings, found = plan.settings, {}
    inputs = {"data_hash": plan.dataset.data_hash, "code_hash": plan.code_hash, "reused_hash": reused_hash}
    for path in folder.path.parent.glob(f"{glob.escape(Path(settings.name).name)}-*/results.json"):
        with suppress(UserError, OSError):  # another run's faults are not this one's
            other, results = RunFolder(path.parent), read_json(path)
            changed, before = other.changes(settings), other.settings()
            if (
                changed
                and only_lengthens(changed)
                and all(results.get(key) == value for key, value in inputs.items())
                and (
                    not settings.model.weights or results["outside_data"] == plan.method.backbone.outside_data
                )
                and not _obstacle(other, before, settings, Checkpoint.load(other.checkpoint).progress)
            ):
                found[before.pretrain.epochs, before.train.steps] = other
    if found:
        shorter = found[max(found)]
        say(f"Starting from a copy of {shorter.path}.")
        # The checkpoint comes last: without it, the run starts anew.
        for file in (
            shorter.config,
            shorter.metrics,
            shorter.pretrained,
            shorter.pretraining,
            shorter.checkpoint,
        ):
            if file.exists():
                _copy(file, folder.path / file.name)


def _obstacle(folder: RunFolder, before: Settings, after: Settings, progress: Progress) -> str | None:
    """Why the run cannot be extended, if it cannot."""
    if after.pretrain.epochs > before.pretrain.epochs:
        if before.pretrain.reuse:
            return "Its backbone is that of pretrain.reuse, so pretrain.epochs has no effect on it."
        if not before.pretrain.epochs:
            return f"It has no pretraining to go on with. {START_ANEW}"
        if before.pretrain.schedule not in OPEN_ENDED:
            return _closed_schedule("pretrain", before.pretrain.schedule)
        if progress.phase == "train" and not folder.pretraining.exists():
            return (
                f"It has no {folder.pretraining.name}, with the optimizer's state at that point. {START_ANEW}"
            )
    elif progress.phase == "train" and progress.step and before.train.schedule not in OPEN_ENDED:
        reuse = f" {shlex.quote(f'pretrain.reuse={folder.path}')} saves pretraining it again."
        return _closed_schedule("train", before.train.schedule) + reuse * folder.pretrained.exists()
    return None


def _closed_schedule(section: str, schedule: str) -> str:
    return (
        f"It cannot be extended: {section}.schedule={schedule} spreads its decay over the whole run, so a "
        f"longer run takes other learning rates from the start. The schedules {' and '.join(OPEN_ENDED)} can "
        f"be extended. {START_ANEW}"
    )


def _set_aside(folder: RunFolder, settings: Settings) -> Path:
    """A whole copy of the run, which every command opens like any other."""
    kept = folder.earlier / f"epochs-{settings.pretrain.epochs}-steps-{settings.train.steps}"
    if not kept.exists():
        scratch = folder.earlier / ".copying"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        for file in vars(folder).values():
            if file.is_file():
                _copy(file, scratch / file.name)
        scratch.rename(kept)
    return kept


def _copy(source: Path, target: Path) -> None:
    with atomic_path(target) as scratch:
        shutil.copyfile(source, scratch)
