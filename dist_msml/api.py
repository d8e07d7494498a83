"""What `train` and `evaluate` do, from Python."""

import os
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from dist_msml.core.world import join_world
from dist_msml.data.episode_file import read_episode_file
from dist_msml.evaluation.results import score_again
from dist_msml.runs.folder import RunFolder
from dist_msml.runs.trained import load_trained
from dist_msml.settings.recipes import load_settings
from dist_msml.training.run import train_in_folder

#: Initial weights come from PyTorch's one generator, so two threads at once would not get their seeds'.
_ONE_AT_A_TIME = threading.RLock()


class Result(SimpleNamespace):
    """The fields of results.json, as attributes. `vars(result)` gives them as a dictionary."""

    __slots__ = ("run_dir",)
    #: The run's folder. It is no field of results.json.
    run_dir: Path
    accuracy: float
    ci95: float

    def __reduce__(self) -> tuple[Any, ...]:
        return _result, (vars(self), self.run_dir)


def run(recipe: str | os.PathLike[str] = "demo", *overrides: str) -> Result:
    """Train, resume or extend the run of this recipe or YAML file with these KEY=VALUE overrides."""
    with _ONE_AT_A_TIME, torch.inference_mode(False), torch.enable_grad():
        results, folder = train_in_folder(load_settings(os.fspath(recipe), overrides))
    return _result(results, folder.path)


def score(
    run_dir: str | os.PathLike[str],
    *overrides: str,
    episodes: str | os.PathLike[str] | None = None,
    save_episodes: str | os.PathLike[str] | None = None,
) -> Result:
    """Score a finished run again. `episodes` is a file to take them from, `save_episodes` one to write."""
    folder = RunFolder(os.fspath(run_dir))
    file = read_episode_file(Path(episodes)) if episodes else None
    # The run may have been trained on another machine.
    overrides = ("device=auto", *(file.overrides() if file else ()), *overrides)
    with _ONE_AT_A_TIME, join_world(folder.settings(overrides)) as world:
        target = Path(save_episodes) if save_episodes else None
        return _result(score_again(load_trained(folder.path, overrides), world, file, target), folder.path)


def _result(fields: dict[str, Any], folder: Path) -> Result:
    result = Result(**fields)
    result.run_dir = folder
    return result
