"""The harness cannot flatter a plug-in, and passes off nothing as another's result."""

import json
import shutil

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import dist_msml
from dist_msml.cli import main
from dist_msml.core.errors import UserError
from dist_msml.methods import FeatureMethod, Method, TransformSettings, build_method
from dist_msml.methods.base import cosine_to_means
from dist_msml.methods.protonet import ProtoNet
from dist_msml.settings.recipes import load_settings
from dist_msml.training.objectives import OBJECTIVES
from dist_msml.training.objectives.base import Objective
from tests.support import (
    ROOT,
    TINY,
    assert_same_weights,
    evaluate,
    last_weights,
    metrics,
    tiny_run,
    tiny_settings,
)

QUICK = ("pretrain.epochs=0", "train.steps=0")
MATCHING = ROOT / "examples/matching.py"


def own(name):
    return f"method.name={__file__}:{name}"


class ByPosition(FeatureMethod):
    def classify(self, support, labels, query, ways, stages):
        guesses = torch.arange(query.shape[1]) * ways // query.shape[1]
        return (nn.functional.one_hot(guesses, ways) + 0 * query[..., :1])[None]


class CentredOnBatch(FeatureMethod):
    def classify(self, support, labels, query, ways, stages):
        centre = support.mean((0, 1))
        return cosine_to_means(support - centre, labels, query - centre, ways)[None]


class CentredOnSupport(FeatureMethod):
    def classify(self, support, labels, query, ways, stages):
        centre = support.mean(1, keepdim=True)
        return cosine_to_means(support - centre, labels, query - centre, ways)[None]


class Noisy(FeatureMethod):
    def classify(self, support, labels, query, ways, stages):
        return cosine_to_means(support, labels, query + 0.1 * torch.randn_like(query), ways)[None]


class FalsePromise(ProtoNet):
    independent_queries = True

    def classify(self, support, labels, query, ways, stages):
        return super().classify(support, labels, query - 0.05 * query.mean(1, keepdim=True), ways, stages)


class OnImages(Method):
    def forward(self, tasks, stages):
        support, query = self.backbone.embed(tasks)
        return cosine_to_means(support, tasks.labels, query - query.mean(1, keepdim=True), tasks.ways)[None]


class TypedSettings(TransformSettings):
    sharpness: float = 3.0


class Typed(FeatureMethod):
    settings_type = TypedSettings

    def __init__(self, backbone, settings):
        super().__init__(backbone, settings)
        self.register_buffer("fitted_on", torch.zeros(2))

    def fit_base_classes(self, features, counts):
        self.fitted_on.copy_(torch.tensor([len(counts), features.norm(dim=-1).mean()]))

    def classify(self, support, labels, query, ways, stages):
        return self.settings.sharpness * cosine_to_means(support, labels, query, ways)[None]


class LateReader(FeatureMethod):
    def classify(self, support, labels, query, ways, stages):
        return self.settings.options.get("gain", 1) * cosine_to_means(support, labels, query, ways)[None]


class Checkpointed(nn.Module):
    def __init__(self, channels, dropout, kind="none"):
        super().__init__()
        self.kind = kind
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Conv2d(inputs, 6, 3, 2, 1, bias=False),
                    nn.BatchNorm2d(6),
                    nn.ReLU(),
                    nn.Dropout(dropout),
                )
                for inputs in (channels, 6)
            )
        )

    def forward(self, x):
        if self.kind == "sequential":
            return checkpoint_sequential(self.blocks, 2, x, use_reentrant=False).flatten(1)
        for block in self.blocks:
            x = (
                block(x)
                if self.kind == "none"
                else checkpoint(block, x, use_reentrant=self.kind == "reentrant")
            )
        return x.flatten(1)


@pytest.mark.parametrize("norm", ["frozen", "support"])
def test_a_querys_position_says_nothing_of_its_class(tmp_path, norm):
    many = ("train.tasks_per_step=40", "train.steps=2", "eval.episodes=150", "pretrain.epochs=0")
    results = tiny_run(tmp_path, own("ByPosition"), f"model.norm={norm}", *many)
    for accuracy in (results["accuracy"], metrics(tmp_path, "train")[-1]["accuracy"]):
        assert accuracy == pytest.approx(20, abs=4)


@pytest.mark.parametrize(
    ("method", "transductive"),
    [
        (f"method.name={ROOT}/tests/usage/plugins.py:CentredOnQueries", True),
        (own("OnImages"), True),
        (own("FalsePromise"), True),
        (own("CentredOnSupport"), False),
        (own("Noisy"), False),
        ("method.name=metasgd", False),
        ("method.name=protonet", False),
    ],
)
def test_a_result_says_whether_queries_really_affect_each_other(trained, method, transductive):
    assert evaluate(trained(), method, "precision=bf16")["transductive"] is transductive


def test_a_method_that_mixes_the_tasks_of_a_batch_gets_one_at_a_time(trained):
    mixing, apart = (evaluate(trained(), own(name)) for name in ("CentredOnBatch", "CentredOnSupport"))
    assert mixing["loss"] == pytest.approx(apart["loss"], rel=1e-6)
    assert not mixing["transductive"]


def test_a_false_promise_does_not_tie_predictions_together(trained, photos):
    classifier = dist_msml.load(trained(), own("FalsePromise")).adapt(photos / "support")
    images = sorted((photos / "new").iterdir())
    assert classifier.probabilities(images)[0] == pytest.approx(
        classifier.probabilities(images[0])[0], rel=1e-4
    )


def test_an_edited_plugin_is_another_run_and_still_scores_the_old_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_constants.py").write_text("GAIN = 1\n")
    code = "from my_constants import GAIN\n" + MATCHING.read_text()
    (tmp_path / "mine.py").write_text(code)
    (tmp_path / "tiny.yaml").write_text("extends: demo\nmethod: {name: 'mine.py:Matching'}")
    command = [
        "train",
        "--config=tiny.yaml",
        *(word for word in TINY if not word.startswith("method.")),
        *QUICK,
    ]
    main(command)
    (first,) = (tmp_path / "runs").iterdir()
    before = json.loads((first / "results.json").read_text())
    (tmp_path / "mine.py").write_text(code.replace("votes = self", "votes = -self"))
    main(command)
    assert len(list((tmp_path / "runs").iterdir())) == 2 and "finished already" not in capsys.readouterr().err
    with pytest.raises(SystemExit, match="of other code"):
        main([*command, f"run.dir={first}"])
    again = evaluate(first)
    assert again["accuracy"] < 20 < before["accuracy"] and again["code_hash"] != before["code_hash"]

    (tmp_path / "mine.py").write_text(code)
    (first / "results.json").unlink()
    (tmp_path / "my_constants.py").write_text("GAIN = 22\n")
    with pytest.raises(SystemExit, match="of other code"):
        main([*command, f"run.dir={first}"])
    (tmp_path / "my_constants.py").write_text("GAIN = 1\n")
    main([*command, f"run.dir={first}"])
    assert (
        evaluate(first, f"method.name={shutil.move('mine.py', 'moved.py')}:Matching")["code_hash"]
        == before["code_hash"]
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["method.name=protonet", "method.geometry=euclidean"],
            r"no setting method\.geometry.*are: .*method\.metric",
        ),
        (["method.steps=3", "method.name=protonet"], r"no setting method\.steps"),
        (["method.options.typo=1"], r"no setting method\.options\.typo.*are: .*method\.geometry"),
        (["method.metric=cosine"], r"msml has no setting method\.metric"),
        (["method.step=3"], r"Did you mean method\.steps"),
        (["method.feature_limit=3"], r"method\.feature_length=None"),
        (
            [f"method.name={MATCHING}:Matching", "method.options.sharpnes=1"],
            r"are: .*method\.options\.sharpness",
        ),
        ([own("OnImages"), "method.centre=true"], r"no setting method\.centre"),
        ([own("Typed"), "method.sharpness=sharp"], r"method\.sharpness='sharp'.*number"),
    ],
)
def test_a_key_that_would_not_act_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        build_method(load_settings("demo", overrides))


def test_a_recipes_keys_drop_away_with_its_method():
    assert tiny_settings("method.name=msml").method.steps == 4
    assert tiny_settings("method.name=metasgd").method.stages is None
    assert tiny_settings("method.name=protonet").method.feature_length is None


def test_an_option_that_is_read_late_acts(trained):
    plain, sharp = (
        evaluate(trained(), own("LateReader"), f"method.options.gain={gain}") for gain in (1, 1e1)
    )
    assert sharp["loss"] != plain["loss"]


def test_a_set_step_size_acts_on_a_finished_maml_run(trained):
    folder = trained("method.name=metasgd")
    assert evaluate(folder, "method.step_size=0.001")["loss"] != evaluate(folder)["loss"]


def test_where_a_plugins_learned_value_started_cannot_be_changed_afterwards(trained):
    with pytest.raises(UserError, match=r"method\.options\.sharpness: only training uses this"):
        evaluate(trained(f"method.name={MATCHING}:Matching"), "method.options.sharpness=3")


def test_a_method_with_typed_settings_fits_on_transformed_base_classes(tmp_path):
    tiny_run(tmp_path, own("Typed"), "method.feature_length=7", *QUICK)
    assert last_weights(tmp_path)["fitted_on"].tolist() == pytest.approx([128, 7])
    assert evaluate(tmp_path, "method.sharpness=9")["loss"] != evaluate(tmp_path)["loss"]


@pytest.mark.parametrize("method", ["protonet", "metasgd", f"{MATCHING}:Matching"])
def test_every_head_can_have_every_transform(trained, tmp_path, method):
    chosen = (f"method.name={method}", "method.whiten=true", "method.feature_power=0.5", "method.centre=true")
    direct = tiny_run(tmp_path, *QUICK, *chosen)
    assert last_weights(tmp_path)["feature_transforms.centre.mean"].any()
    afterwards = evaluate(trained("train.steps=0"), *chosen)
    assert afterwards["loss"] == pytest.approx(direct["loss"], rel=1e-5)
    assert evaluate(trained("train.steps=0"), chosen[0])["loss"] != pytest.approx(direct["loss"], rel=1e-3)


def test_an_objective_is_one_class_and_one_line(tmp_path, monkeypatch):
    class Flipped(Objective):
        metrics = ("flip_accuracy",)

        def __init__(self, features, classes, settings):
            super().__init__(features, classes, settings)
            self.head = nn.Linear(features, 1)

        def forward(self, batch):
            margins = self.head(batch.features) - self.head(batch.embed(batch.images.flip(2)))
            return torch.stack([nn.functional.softplus(-margins).sum(), (margins > 0).sum()])

    with pytest.raises(UserError, match="none of classes"):
        tiny_run(tmp_path, "pretrain.objectives.flipped=0.5")
    monkeypatch.setitem(OBJECTIVES, "flipped", Flipped)
    tiny_run(tmp_path, "pretrain.objectives.flipped=0.5", "train.steps=0")
    rows = metrics(tmp_path, "pretrain")
    assert 20 < rows[-1]["flip_accuracy"] < 80 and rows[-1]["loss"] > 5 + 0.25 and "accuracy" in rows[-1]


@pytest.mark.parametrize("norm", ["frozen", "support", "batch"])
@pytest.mark.parametrize("method", ["msml", "metasgd"])
def test_a_backbone_that_checkpoints_trains_as_it_would_without(tmp_path, method, norm):
    chosen = (
        f"model.backbone={__file__}:Checkpointed",
        "model.options=None",
        f"model.norm={norm}",
        f"method.name={method}",
    )
    short = (
        "train.steps=2",
        "train.tasks_per_step=2",
        "eval.episodes=2",
        "eval.val_episodes=2",
        "pretrain.batch=1600",
    )
    short += (f"pretrain.epochs={int(norm == 'frozen')}",)
    for kind in ("none", "plain", "reentrant", "sequential"):
        tiny_run(tmp_path / kind, *chosen, *short, f"model.options.kind={kind}")
        assert_same_weights(tmp_path / kind, tmp_path / "none")
        assert [row["loss"] for row in metrics(tmp_path / kind)] == [
            row["loss"] for row in metrics(tmp_path / "none")
        ]


def test_checkpointing_still_saves_memory():
    def saved_bytes(kind):
        chosen = (
            f"model.backbone={__file__}:Checkpointed",
            "model.options=None",
            f"model.options.kind={kind}",
        )
        backbone, images = build_method(tiny_settings(*chosen)).backbone, torch.randn(8, 1, 16, 16)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            backbone(images)
        return sum(sizes)

    assert saved_bytes("plain") < 0.5 * saved_bytes("none")
