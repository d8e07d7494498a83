"""Every setting of a run, typed and validated. The docstring under a key is its documentation everywhere."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    SerializeAsAny,
    field_validator,
    model_validator,
)
from pydantic import PositiveInt as Count

Norm = Literal["frozen", "support", "batch"]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class RunSettings(Section):
    dir: str | None = None
    """The run's folder. By default it is `runs/NAME-HASH`. The hash covers the settings that differ from the
    defaults, the data and any plug-in's code, so the same command finds the same folder."""


class DataSettings(Section):
    path: str | None = None
    """A prepared folder, its address (`s3://`, `gs://`, `hf://`, `https://`), or `synthetic`."""
    train_on: Literal["train", "train+val"] = "train"
    """The splits to train on. With `train+val` nothing is left to choose a checkpoint on, so the last is
    taken."""
    size: Count | None = None
    """The side of the network's input, in pixels. By default the backbone's own, or 84."""
    resize: Count | None = None
    """The side that images are decoded to. Scoring takes the centre of it. By default the backbone's own, or
    `data.size`."""
    channels: Annotated[int, Field(ge=1, le=3)] = 3
    """1 for grey, 3 for colour."""
    interpolation: Literal["bilinear", "bicubic"] | None = None
    """How images are resized. By default the backbone's own, or `bilinear`."""
    mean: list[float] | None = None
    """Subtracted from pixels that run from 0 to 1. By default the backbone's own, or `[0.45]`."""
    std: list[PositiveFloat] | None = None
    """Divides them. By default the backbone's own, or `[0.27]`."""
    memory_gb: PositiveFloat = 4.0
    """Each process's budget for images and features."""
    cache_gb: Annotated[float, Field(ge=0)] = 50.0
    """The most that decoded images, features and fetched shards take on disk."""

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
    """A random resized crop that keeps at least this share of the image."""
    flip: bool = False
    """Flips half of the images from left to right."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Rotates by up to so many degrees."""
    shift: Fraction = 0.0
    """Shifts by up to this share of the side."""
    colour: Fraction = 0.0
    """Changes brightness, contrast and saturation, each by up to this share."""


class ModelSettings(Section):
    backbone: str = "conv4"
    """`conv4`, `resnet12`, `wrn-DEPTH-WIDTH`, a timm name, or `FILE.py:NAME`."""
    weights: str | None = None
    """A local weights file, or `random`."""
    norm: Norm = "frozen"
    """What batch norm takes: the running statistics (`frozen`), the support set's (`support`), or the
    support's and the queries' own (`batch`, which is transductive)."""
    dropout: Fraction = 0.0
    """The dropout rate: inside a WRN's blocks, after ResNet-12's, or on any other backbone's features."""
    mirror: bool = False
    """Averages an image's features with those of its flipped copy, outside pretraining. It doubles the
    backbone's work, and needs `model.norm=frozen`."""
    activation_checkpointing: bool = False
    """Each block of the backbone keeps only its input, and runs again in the backward pass. The result is the
    same. It does not apply to an inner loop that adapts the backbone."""
    options: dict[str, Any] = {}
    """Arguments of the backbone, such as `model.options.width=32`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mirror and self.norm != "frozen":
            raise ValueError(f"model.norm={self.norm} needs model.mirror=false")
        return self


class EpisodeSettings(Section):
    ways: Annotated[int, Field(ge=2)] = 5
    """The classes in a task."""
    shots: Count = 1
    """The support images of each class."""
    queries: Count = 15
    """The query images of each class."""
    query_dirichlet: PositiveFloat | None = None
    """Makes the queries uneven, in training and in scoring: the classes share ways x queries by a Dirichlet
    distribution of this concentration. Papers use 2."""


class MethodSettings(Section):
    """The base of each method's own settings."""

    name: str = "msml"
    """A built-in method, or `FILE.py:NAME`."""


class UncheckedMethodSettings(MethodSettings):
    """Keys as they were given, until the method that they are for has been imported."""

    model_config = ConfigDict(extra="allow")


class ScheduleSettings(Section):
    schedule: Literal["constant", "step", "cosine"] = "cosine"
    """The learning rate schedule. `cosine` falls to zero."""
    decay: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The factor by which the `step` schedule lowers the learning rate."""
    decay_every: Count = 2000
    """The steps between two such decays."""
    warmup: NonNegativeInt = 0
    """The length of a linear warm-up: epochs in pretraining, and steps in meta-training."""


class PretrainSettings(ScheduleSettings):
    epochs: NonNegativeInt = 0
    """0 skips pretraining."""
    reuse: str | None = None
    """A run's folder, whose pretrained backbone is taken instead. It needs that run's `data.size`, `resize`,
    `interpolation`, `mean` and `std`."""
    scale: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Pretrains on the same crops in fewer pixels: this share of `data.size`. A backbone of fixed size, such
    as a ViT or Conv4 with `hidden`, needs 1."""
    batch: Annotated[int, Field(ge=2)] = 128
    """The images in a step, over all ranks."""
    ghost_batch: Annotated[int, Field(ge=2)] | None = None
    """Ghost batch norm: statistics are taken over groups of this many images, and each rank takes whole
    groups. Unset, they are taken over the whole batch, across ranks."""
    parts: Count = 1
    """Micro-batches, whose gradients accumulate. With `pretrain.ghost_batch` the result is the same. Without
    it each has its own statistics, which changes the result."""
    lr: PositiveFloat = 0.1
    """The learning rate of SGD."""
    muon_lr: PositiveFloat | None = None
    """Trains the filters of a built-in network with Muon, at this learning rate. SGD keeps the rest."""
    decay: Annotated[float, Field(gt=0, le=1)] = 0.2
    decay_every: Count = 30
    """The epochs between two such decays."""
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    """SGD's Nesterov momentum."""
    weight_decay: NonNegativeFloat = 5e-4
    """SGD's weight decay."""
    label_smoothing: Fraction = 0.0
    """Of the classifier's cross-entropy."""
    hidden: Count | None = None
    """The units of a hidden layer in the classifier."""
    classifier: Literal["linear", "cosine"] = "linear"
    """`cosine` scores a class by ten times the cosine to its vector."""
    augment: AugmentSettings = AugmentSettings()
    transfer_check: bool = True
    """Fits a linear probe on novel classes afterwards, and reports its accuracy."""
    objectives: dict[str, NonNegativeFloat] = {"classes": 1.0}
    """The weight of each pretraining loss. `classes` is the classifier's cross-entropy."""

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
    """The outer steps. 0 skips meta-training."""
    tasks_per_step: Count = 8
    """The meta-batch size, over all ranks."""
    tasks_per_part: Count | None = None
    """The tasks that a rank takes at once, with gradient accumulation over the rest. By default as many as
    fit. Lower it if a GPU runs out of memory."""
    micro_batch: Count | None = None
    """With `model.norm=frozen`, the most images whose activations a rank keeps. A larger task is recomputed
    in micro-batches. By default as many as fit."""
    fixed_tasks: Count | None = None
    """Cycles through so many tasks, each augmented anew."""
    images_per_class: Count | None = None
    """Meta-trains on only so many images of each class, which bounds what a frozen backbone has to embed."""
    ways: Annotated[int, Field(ge=2)] | None = None
    """The ways of training tasks, if not `episode.ways`."""
    queries: Count | None = None
    """The queries of training tasks, if not `episode.queries`."""
    turn_classes: bool = False
    """Rotates each class of a training task by 90, 180 or 270 degrees, so that it is new to the pretrained
    backbone. It is for photos that have an upright, and is refused where rotations are classes already."""
    related: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of training tasks whose classes come from as few outer folders as possible, such as one
    alphabet of Omniglot."""
    backbone: Literal["none", "subset", "all"] = "subset"
    """What the outer loop trains of the backbone. `subset` is the MSML paper's: biases, norms and 1x1
    convolutions."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """`sgd` has Nesterov momentum of 0.9."""
    weight_decay: NonNegativeFloat = 0.0
    """An L2 penalty on what that optimizer trains."""
    lr: PositiveFloat = 1e-4
    """The backbone's learning rate."""
    muon_lr: PositiveFloat | None = None
    """Trains the filters of a built-in network with Muon, at this learning rate. It does not act with a
    learned head, or a method that has optimizers of its own."""
    method_lr: PositiveFloat | None = None
    """The learning rate of the method's own parameters, if not `train.lr`."""
    head_lr: PositiveFloat = 0.01
    """The learning rate of a learned head, which takes plain gradient descent."""
    augment: AugmentSettings = AugmentSettings()
    checkpoint_every: Count = 500
    """The steps between checkpoints, in both phases."""
    log_every: Count = 20
    """The steps between lines of `metrics.jsonl`, in both phases."""


class EvalSettings(Section):
    split: Literal["val", "test"] = "test"
    """The classes to score. `val` leaves the test classes untouched: use it while tuning."""
    episodes: Annotated[int, Field(ge=1)] = 2000
    """How many episodes are scored."""
    seed: NonNegativeInt = 0
    """Chooses the scored episodes, so that runs with different `seed` meet the same ones."""
    val_every: Count = 500
    """The steps between validations. One also runs before the first step and after the last."""
    val_episodes: Count = 500
    """The episodes of each validation."""


class WandbSettings(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows `WANDB_MODE` and `wandb offline`, and is otherwise online only if you are logged in."""
    project: str = "dist-msml"
    """The project. `WANDB_PROJECT` replaces the default."""
    entity: str | None = None
    """The team."""
    group: str | None = None
    """A group of runs. A job array is one."""


class DeepSpeedSettings(Section):
    zero_stage: NonNegativeInt = 0
    """ZeRO's stage, from 0 to 3."""
    offload: bool = False
    """Keeps the optimizer's state in the host's memory, from stage 1 on."""
    config: str | None = None
    """Your own DeepSpeed JSON file."""


class Settings(Section):
    format_version: Literal[2] = 2
    """That of the run's folder."""
    name: str = "run"
    """A label for the run. By default the recipe's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Of the initial weights, the training tasks, augmentation and dropout."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware has it. `fp32` uses no TF32. Weights and the head's inner loop always
    stay in float32."""
    deterministic: bool = False
    """Makes cuDNN take repeatable algorithms instead of the fastest. A CPU always repeats."""
    compile: Literal["auto", "none", "fuse", "graphs"] = "auto"
    """`fuse` trains the backbone through `torch.compile`, and `graphs` also replays each step as a CUDA
    graph. `auto` does each on one GPU, where the run is long enough to repay it."""
    engine: Literal["ddp", "deepspeed"] = "ddp"
    """What reduces the gradients and steps the optimizer."""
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
