"""Everything that a run needs to go on. It says nothing of ranks or engines, so it resumes on any."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

from torch import Tensor

from dist_msml.core.tensor_file import load_tensors, save_tensors

GROUPS = ("weights", "optimizer", "best")


@dataclass
class Provenance:
    """What a set of weights has seen."""

    #: The identities of the classes that it was trained on.
    classes: list[str] = field(default_factory=list)
    #: Where its backbone came from, if it was trained on other data than the run's.
    outside_data: str | None = None


@dataclass
class Progress:
    data_hash: str
    provenance: Provenance
    phase: Literal["pretrain", "train"] = "pretrain"
    step: int = 0
    #: The metrics summed over the `unlogged` steps since the last line of metrics.
    totals: list[float] = field(default_factory=list)
    unlogged: int = 0
    #: The length of metrics.jsonl. What lies beyond is from steps that will be taken again.
    metrics_bytes: int = 0
    validated_step: int | None = None
    best_step: int | None = None
    best_accuracy: float | None = None
    transfer_accuracy: float | None = None
    #: Of the plug-ins' code, and of the backbone that `pretrain.reuse` gave.
    code_hash: str | None = None
    reused_hash: str | None = None
    #: What the run computes in, so that `precision=auto` chooses once.
    precision: str | None = None


@dataclass
class Checkpoint:
    """There is no random state: every draw is a function of the seed and the step."""

    progress: Progress
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    #: The trained parameters as they were at `progress.best_step`.
    best: dict[str, Tensor] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        tensors = {
            f"{group}/{name}": value for group in GROUPS for name, value in getattr(self, group).items()
        }
        save_tensors(path, tensors, asdict(self.progress))

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors, facts = load_tensors(path)
        facts["provenance"] = Provenance(**facts["provenance"])
        checkpoint = cls(Progress(**facts))
        for label, value in tensors.items():
            group, name = label.split("/", 1)
            getattr(checkpoint, group)[name] = value
        return checkpoint
