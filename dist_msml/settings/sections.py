"""Every setting of a run, typed and validated. docs/settings.md describes them to users."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)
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
    cache_gb: Annotated[float, Field(ge=0)] = 50.0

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

    @property
    def training_splits(self) -> list[str]:
        return self.train_on.split("+")

    @property
    def training_budget(self) -> int:
        """Bytes for the training images. The rest is for the classes that are scored."""
        return int(self.memory_gb * 1e9 * 0.75)

    @property
    def scoring_budget(self) -> int:
        return int(self.memory_gb * 1e9) - self.training_budget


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
    activation_checkpointing: bool = False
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
    query_dirichlet: Rate | None = None


class MethodSettings(Section):
    """The base of each method's own settings."""

    name: str = "msml"


class UncheckedMethodSettings(MethodSettings):
    """Keys as they were given, until the method that they are for has been imported."""

    model_config = ConfigDict(extra="allow")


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
    ghost_batch: Annotated[int, Field(ge=2)] | None = None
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
    turned: Fraction = 0.0
    transfer_check: bool = True
    objectives: dict[str, NonNegativeFloat] = {"classes": 1.0}

    @field_validator("objectives")
    @classmethod
    def _with_classes(cls, weights: dict[str, float]) -> dict[str, float]:
        return {"classes": 1.0} | weights

    def groups(self, images: int) -> int | None:
        """How many ghost batches a step has, in a training set of so many images."""
        return self.ghost_batch and max(1, min(self.batch, images) // self.ghost_batch)

    def side(self, data: DataSettings) -> int:
        """That of a pretraining image."""
        assert data.size
        return max(1, round(data.size * self.scale))


class TrainSettings(ScheduleSettings):
    steps: NonNegativeInt = 1000
    tasks_per_step: Count = 8
    tasks_per_part: Count | None = None
    micro_batch: Count | None = None
    fixed_tasks: Count | None = None
    images_per_class: Count | None = None
    ways: Annotated[int, Field(ge=2)] | None = None
    queries: Count | None = None
    turn_classes: bool = False
    related: Annotated[float, Field(ge=0, le=1)] = 0.0
    backbone: Literal["none", "subset", "all"] = "subset"
    optimizer: Literal["adam", "sgd"] = "adam"
    weight_decay: NonNegativeFloat = 0.0
    lr: Rate = 1e-4
    muon_lr: Rate | None = None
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
    offload: bool = False
    config: str | None = None


class Settings(Section):
    format_version: Literal[2] = 2
    name: str = "run"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    deterministic: bool = False
    compile: Literal["auto", "none", "fuse", "graphs"] = "auto"
    engine: Literal["ddp", "deepspeed"] = "ddp"
    deepspeed: DeepSpeedSettings = DeepSpeedSettings()
    run: RunSettings = RunSettings()
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    episode: EpisodeSettings = EpisodeSettings()
    method: SerializeAsAny[MethodSettings] = UncheckedMethodSettings()
    pretrain: PretrainSettings = PretrainSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    wandb: WandbSettings = WandbSettings()

    @field_validator("method", mode="before")
    @classmethod
    def _any_keys(cls, keys: Any) -> Any:
        return UncheckedMethodSettings(**keys) if isinstance(keys, dict) else keys

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.eval.split == "val" and self.data.train_on != "train":
            raise ValueError(
                "eval.split=val would score classes that are trained on: set eval.split=test, "
                "or train a run with data.train_on=train"
            )
        needed = self.train_episode.shots + self.train_episode.queries
        if self.train.steps and (self.train.images_per_class or needed) < needed:
            raise ValueError(
                f"a training task takes {needed} images of a class: set train.images_per_class=None"
            )
        return self

    @property
    def train_episode(self) -> EpisodeSettings:
        """The shape of a meta-training task, which may have other ways and queries than a test."""
        return EpisodeSettings(
            ways=self.train.ways or self.episode.ways,
            shots=self.episode.shots,
            queries=self.train.queries or self.episode.queries,
            query_dirichlet=self.episode.query_dirichlet,
        )
