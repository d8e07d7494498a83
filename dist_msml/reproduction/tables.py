"""Each table's rows, with the papers' figures."""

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
# With the published accuracy at 1 and at 5 shots.
ABLATIONS = {
    "msml": ((), {1: 62.42, 5: 77.32}),
    "no-stages": (("method.multi_stage=false",), {1: 61.50, 5: 77.02}),
    "no-stiefel": (("method.geometry=euclidean",), {1: 61.12, 5: 76.19}),
    "neither": (("method.multi_stage=false", "method.geometry=euclidean"), {1: 60.80, 5: 76.23}),
}
OUR_CHOICES = {"learned-start": ("method.head_start=learned",), "first-order": ("method.second_order=false",)}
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
        task, cosine, untrained = f"episode.shots={shots}", f"cosine-{shots}shot", f"pretrained-{shots}shot"
        source = None if untrained == PRETRAINED else PRETRAINED
        yield Row(untrained, recipe, (task, *UNTRAINED), against=cosine, backbone=source)
        yield Row(cosine, recipe, (task, *COSINE), backbone=PRETRAINED)
        yield Row(f"msml-{shots}shot", recipe, (task,), against=cosine, backbone=PRETRAINED)
    changes = {name: overrides for name, (overrides, _) in ABLATIONS.items() if overrides} | OUR_CHOICES
    for name, overrides in changes.items():
        yield Row(f"{name}-1shot", recipe, overrides, against="msml-1shot", backbone=PRETRAINED)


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
    "mini": Table("the same for msml_mini, which needs a GPU", tuple(_mini("msml_mini"))),
    "msml-paper": Table("the MSML paper's results and ablations; needs a GPU", tuple(_msml_paper())),
    "omniglot": Table("the weighted-prior paper's twelve results", tuple(_omniglot())),
    "prior-weight": Table("that paper's curve over the prior weight", tuple(_prior_weight())),
}
