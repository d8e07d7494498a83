"""Each table's rows, with the papers' accuracies."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One run. Its name is also its folder's."""

    name: str
    recipe: str
    overrides: tuple[str, ...] = ()
    published: float | None = None
    #: The row that this one is compared with, episode by episode.
    against: str | None = None
    #: The row whose pretrained backbone this one starts from.
    backbone: str | None = None


@dataclass(frozen=True)
class Table:
    summary: str
    rows: tuple[Row, ...]


PRETRAINED = "pretrained-1shot"
UNTRAINED = ("train.steps=0",)
COSINE = ("method.name=protonet", "method.metric=cosine", "train.steps=0")
TRANSFORMS = ("method.feature_power=0.5", "method.centre=true")
# With the published accuracy at 1 and at 5 shots.
ABLATIONS = {
    "msml": ((), {1: 62.42, 5: 77.32}),
    "no-stages": (("method.multi_stage=false",), {1: 61.50, 5: 77.02}),
    "no-stiefel": (("method.geometry=euclidean",), {1: 61.12, 5: 76.19}),
    "neither": (("method.multi_stage=false", "method.geometry=euclidean"), {1: 60.80, 5: 76.23}),
}
ABLATION_CHANGES = {name: overrides for name, (overrides, _) in ABLATIONS.items() if overrides}
OUR_CHOICES = {
    "learned-start": ("method.head_start=learned",),
    "first-order": ("method.second_order=false",),
    "upright": ("train.turn_classes=false",),
}
QUERIES = ("method.use_queries=true", "episode.query_dirichlet=2")
QUERY_CHANGES = {
    **ABLATION_CHANGES,
    "prior-0.9": ("method.prior_weight=0.9",),
    "untrained": UNTRAINED,
    "inductive": ("method.use_queries=false",),
}
# A head that has to move far, as the paper's does, in the paper's number of steps.
PAPER_HEAD = (
    "method.head_start=learned",
    "method.steps=100",
    "method.stages=[21, 51, 100]",
    "method.stage_weights=[0.1, 0.2, 0.7]",
    "method.step_size=0.1",
    "method.learn_step_size=false",
)
# A backbone that pretrains in five minutes, at 32 pixels, and is scored on validation classes.
TRIAL = (
    "model.backbone=wrn-10-2",
    "data.size=40",
    "data.resize=46",
    "pretrain.scale=0.8",
    "pretrain.epochs=6",
    "pretrain.ghost_batch=None",
    "model.mirror=false",
    "eval.split=val",
)
PRETRAINING_CHANGES = {
    "recipe": (),
    "sgd": ("pretrain.muon_lr=None",),
    "linear-classifier": ("pretrain.classifier=linear",),
    "step-schedule": ("pretrain.schedule=step", "pretrain.decay_every=2"),
    "more-augmentation": ("pretrain.augment.area=0.2", "pretrain.augment.colour=0.4"),
    "ghost-batches": ("pretrain.ghost_batch=16",),
    "wide-features": ("model.backbone=wrn-10-2-512",),
}
ONE_EPOCH, FROM_SCRATCH = "pretrain.epochs=1", "model.norm=support"
# Each starts as in its paper, from a pretrained backbone or from random weights.
META_TRAINED = {
    "meta-baseline": (ONE_EPOCH,),
    "feat": (ONE_EPOCH,),
    "frn": (ONE_EPOCH,),
    "mtl": (ONE_EPOCH, "method.steps=10"),
    "r2d2": (FROM_SCRATCH,),
    "matching": (FROM_SCRATCH, "method.reads=2"),
    "relation": (FROM_SCRATCH, "method.width=32"),
    "reptile": (
        *(FROM_SCRATCH, "train.queries=9", "method.steps=10", "method.step_size=0.003"),
        *("method.train_steps=10", "method.train_batch=5"),
    ),
}
OMNIGLOT_TASKS = ("5way_1shot", "5way_5shot", "20way_1shot", "20way_5shot")
# With the published accuracy on each of those.
PRIORS = {
    "plain": ("1", (97.76, 99.20, 92.13, 97.03)),
    "0.8": ("0.8", (97.55, 99.16, 91.55, 96.56)),
    "1-alpha": ("1-alpha", (97.52, 99.22, 91.56, 96.68)),
}


def _msml_paper() -> Iterator[Row]:
    yield Row(PRETRAINED, "msml_paper_1shot", UNTRAINED)
    for shots in (1, 5):
        for name, (overrides, published) in ABLATIONS.items():
            against = f"msml-{shots}shot" if overrides else None
            recipe = f"msml_paper_{shots}shot"
            yield Row(f"{name}-{shots}shot", recipe, overrides, published[shots], against, PRETRAINED)


def _mini(recipe: str) -> Iterator[Row]:
    for shots in (1, 5):
        task, cosine, full = f"episode.shots={shots}", f"cosine-{shots}shot", f"msml-{shots}shot"
        untrained = f"pretrained-{shots}shot"
        source = None if untrained == PRETRAINED else PRETRAINED
        yield Row(untrained, recipe, (task, *UNTRAINED), against=cosine, backbone=source)
        yield Row(cosine, recipe, (task, *COSINE, *TRANSFORMS), backbone=PRETRAINED)
        yield Row(full, recipe, (task,), against=cosine, backbone=PRETRAINED)
        yield Row(f"queries-{shots}shot", recipe, (task, *QUERIES), backbone=PRETRAINED)
        for name, overrides in (ABLATION_CHANGES | OUR_CHOICES).items():
            yield Row(f"{name}-{shots}shot", recipe, (task, *overrides), against=full, backbone=PRETRAINED)
    yield Row("paper-head-1shot", recipe, PAPER_HEAD, against="msml-1shot", backbone=PRETRAINED)
    for name, overrides in ABLATION_CHANGES.items():
        yield Row(
            f"paper-head-{name}-1shot",
            recipe,
            (*PAPER_HEAD, *overrides),
            against="paper-head-1shot",
            backbone=PRETRAINED,
        )


def _queries() -> Iterator[Row]:
    for shots in (1, 5):
        full, task = f"full-{shots}shot", (f"episode.shots={shots}", "eval.split=val", *QUERIES)
        yield Row(full, "msml_mini_cpu", task, backbone=None if shots == 1 else "full-1shot")
        for name, change in QUERY_CHANGES.items():
            yield Row(
                f"{name}-{shots}shot", "msml_mini_cpu", (*task, *change), against=full, backbone="full-1shot"
            )


def _pretraining() -> Iterator[Row]:
    for name, change in PRETRAINING_CHANGES.items():
        yield Row(name, "msml_mini_cpu", (*TRIAL, *COSINE, *change), against="recipe" if change else None)


def _meta_trained() -> Iterator[Row]:
    first = "meta-baseline-start"
    for name, own in META_TRAINED.items():
        start, overrides = f"{name}-start", (f"method.name={name}", *own)
        source = first if ONE_EPOCH in own else None
        yield Row(
            start, "meta_trained_cpu", (*overrides, *UNTRAINED), backbone=None if start == first else source
        )
        yield Row(name, "meta_trained_cpu", overrides, against=start, backbone=source)


def _omniglot() -> Iterator[Row]:
    for column, task in enumerate(OMNIGLOT_TASKS):
        recipe = f"metasgd_paper_{task}" if column else "metasgd_paper"
        for name, (weight, published) in PRIORS.items():
            against = None if name == "plain" else f"plain-{task}"
            yield Row(
                f"{name}-{task}", recipe, (f"method.prior_weight={weight}",), published[column], against
            )


def _prior_weight() -> Iterator[Row]:
    for weight in (f"{percent / 100:.2f}" for percent in range(70, 131, 5)):
        against = None if weight == "1.00" else "prior-1.00"
        yield Row(
            f"prior-{weight}", "metasgd_paper_5way_5shot", (f"method.prior_weight={weight}",), against=against
        )


TABLES = {
    "mini-cpu": Table("msml_mini_cpu beside cosine, and its ablations", tuple(_mini("msml_mini_cpu"))),
    "cifar-fs-cpu": Table("the same for msml_cifar_fs_cpu", tuple(_mini("msml_cifar_fs_cpu"))),
    "queries": Table("the ablations of the loop that uses the queries", tuple(_queries())),
    "pretraining": Table("what each choice in its pretraining gives, at a small size", tuple(_pretraining())),
    "meta-trained": Table("eight baselines beside their untrained starts", tuple(_meta_trained())),
    "mini": Table("mini-cpu's rows for msml_mini, which needs a GPU", tuple(_mini("msml_mini"))),
    "cifar-fs": Table("the same for msml_cifar_fs, which needs a GPU", tuple(_mini("msml_cifar_fs"))),
    "msml-paper": Table("the MSML paper's results and ablations; needs a GPU", tuple(_msml_paper())),
    "omniglot": Table("the weighted-prior paper's twelve results", tuple(_omniglot())),
    "prior-weight": Table("that paper's curve over the prior weight", tuple(_prior_weight())),
}
