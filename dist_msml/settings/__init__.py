"""Every setting of a run, typed and validated. docs/settings.md describes them to users."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, model_validator
from pydantic import PositiveFloat as Rate
from pydantic import PositiveInt as Count

Norm = Literal["frozen", "support", "batch"]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class RunSettings(Section):
    dir: str | None = None


class DataSettings(Section):
    path: str | None = None
    train_on: Literal["train", "train+val"] = "train"
    # What is left as None comes from the backbone: see models.preprocessing.
    size: Count | None = None
    resize: Count | None = None
    channels: Annotated[int, Field(ge=1, le=3)] = 3
    interpolation: Literal["bilinear", "bicubic"] | None = None
    mean: list[float] | None = None
    std: list[Rate] | None = None
    memory_gb: Rate = 4.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.channels == 2:
            raise ValueError("data.channels is 1 (grey) or 3 (colour)")
        if self.size and self.resize and self.resize < self.size:
            raise ValueError(f"data.resize ({self.resize}) is less than data.size ({self.size})")
        for key, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in (1, self.channels):
                raise ValueError(f"data.{key} has {len(values)} values for {self.channels} channel(s)")
        return self


class AugmentSettings(Section):
    area: Annotated[float, Field(gt=0, le=1)] | None = None
    flip: bool = False
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    shift: Fraction = 0.0
    colour: Fraction = 0.0


class ModelSettings(Section):
    backbone: str = "conv4"
    weights: str | None = None
    norm: Norm = "frozen"
    dropout: Fraction = 0.0
    mirror: bool = False
    options: dict[str, Any] = {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mirror and self.norm != "frozen":
            raise ValueError(f"model.norm={self.norm} needs model.mirror=false")
        return self


class EpisodeSettings(Section):
    ways: Annotated[int, Field(ge=2)] = 5
    shots: Count = 1
    queries: Count = 15


class MethodSettings(Section):
    name: str = "msml"
    steps: Count = 100
    step_size: Rate = 0.1
    step_schedule: Literal["constant", "exponential", "cosine"] = "constant"
    learn_step_size: bool = False
    stages: list[Count] | None = None
    stage_weights: list[NonNegativeFloat] | None = None
    multi_stage: bool = True
    prior_weight: Rate | Literal["learned", "1-alpha"] = 1.0
    geometry: Literal["stiefel", "euclidean"] = "stiefel"
    retract: bool = False
    second_order: bool = True
    head_start: Literal["class_means", "learned"] = "class_means"
    feature_length: Rate | None = 10.0
    feature_power: Rate | None = None
    feature_limit: Rate | None = None
    whiten: bool = False
    metric: Literal["cosine", "euclidean"] = "cosine"
    backend: Literal["auto", "reference", "torch", "triton"] = "auto"
    options: dict[str, Any] = {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        stages = self.stages or [self.steps]
        if any(a >= b for a, b in pairwise(stages)) or stages[-1] != self.steps:
            raise ValueError(f"method.stages {stages} must ascend and end at method.steps ({self.steps})")
        weights = self.stage_weights
        if weights is not None and (len(weights) != len(stages) or not any(weights)):
            raise ValueError(f"method.stage_weights {weights} needs one weight for each stage of {stages}")
        return self

    def weighted_stages(self) -> dict[int, float]:
        """The inner steps that have a query loss, each with its weight in the meta-loss."""
        if not (self.multi_stage and self.stages):
            return {self.steps: 1.0}
        equal = [1 / len(self.stages)] * len(self.stages)
        return dict(zip(self.stages, self.stage_weights or equal, strict=True))


class ScheduleSettings(Section):
    schedule: Literal["constant", "step", "cosine"] = "cosine"
    decay: Annotated[float, Field(gt=0, le=1)] = 0.5
    decay_every: Count = 2000
    warmup: NonNegativeInt = 0


class PretrainSettings(ScheduleSettings):
    epochs: NonNegativeInt = 0
    reuse: str | None = None
    scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch: Annotated[int, Field(ge=2)] = 128
    parts: Count = 1
    lr: Rate = 0.1
    muon_lr: Rate | None = None
    decay: Annotated[float, Field(gt=0, le=1)] = 0.2
    decay_every: Count = 30
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 5e-4
    label_smoothing: Fraction = 0.0
    hidden: Count | None = None
    classifier: Literal["linear", "cosine"] = "linear"
    augment: AugmentSettings = AugmentSettings()
    transfer_check: bool = True


class TrainSettings(ScheduleSettings):
    steps: NonNegativeInt = 1000
    tasks_per_step: Count = 8
    tasks_per_part: Count | None = None
    fixed_tasks: Count | None = None
    ways: Annotated[int, Field(ge=2)] | None = None
    queries: Count | None = None
    turn_classes: bool = False
    backbone: Literal["none", "subset", "all"] = "subset"
    lr: Rate = 1e-4
    method_lr: Rate | None = None
    head_lr: Rate = 0.01
    augment: AugmentSettings = AugmentSettings()
    checkpoint_every: Count = 500
    log_every: Count = 20


class EvalSettings(Section):
    split: Literal["val", "test"] = "test"
    episodes: Annotated[int, Field(ge=1)] = 2000
    seed: NonNegativeInt = 0
    val_every: Count = 500
    val_episodes: Count = 500


class WandbSettings(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str = "dist-msml"
    entity: str | None = None
    group: str | None = None


class DeepSpeedSettings(Section):
    zero_stage: NonNegativeInt = 0
    config: str | None = None


class Settings(Section):
    format_version: Literal[1] = 1
    name: str = "run"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    deterministic: bool = False
    compile: Literal["none", "fuse", "graphs"] = "none"
    engine: Literal["ddp", "deepspeed"] = "ddp"
    deepspeed: DeepSpeedSettings = DeepSpeedSettings()
    run: RunSettings = RunSettings()
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    episode: EpisodeSettings = EpisodeSettings()
    method: MethodSettings = MethodSettings()
    pretrain: PretrainSettings = PretrainSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    wandb: WandbSettings = WandbSettings()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.eval.split == "val" and self.data.train_on != "train":
            raise ValueError(
                "eval.split=val would score classes that are trained on: set data.train_on=train"
            )
        return self

    @property
    def train_episode(self) -> EpisodeSettings:
        """The shape of a meta-training task, which may have other ways and queries than a test."""
        return EpisodeSettings(
            ways=self.train.ways or self.episode.ways,
            shots=self.episode.shots,
            queries=self.train.queries or self.episode.queries,
        )

    @property
    def pretrain_size(self) -> int:
        """The side of a pretraining image."""
        assert self.data.size
        return max(1, round(self.data.size * self.pretrain.scale))
