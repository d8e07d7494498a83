"""The settings that a message advises are taken from its text, and each must put the mistake right."""

import ast
import re
import shutil

import pytest
import torch

from dist_msml import UserError, load
from dist_msml.core.world import single_process
from dist_msml.methods import METHODS, build_method
from dist_msml.settings.recipes import KEYS, OPEN
from dist_msml.training.plan import make_plan
from tests.data.layouts import class_folders, plain_classes
from tests.support import ROOT, evaluate, tiny_run, tiny_settings

SETTING = r"\b[a-z_]+\.[a-z_.]+=\w+"
UNTRAINED = ("pretrain.epochs=0", "train.steps=0")
#: A mistake, and the words after which its message turns to advice.
TRAINING = [
    ("pretrain.objectives.classes=0", "to skip"),
    ("pretrain.objectives=1", "write"),
    ("pretrain.reuse=elsewhere model.weights=weights.pt", "set "),
    ("pretrain.ghost_batch=None pretrain.batch=8 pretrain.parts=5", "set "),
    ("pretrain.ghost_batch=None pretrain.batch=9000 pretrain.parts=2000", "set "),
    ("data.train_on=train+val eval.split=val", "set "),
    ("model.options.colour=1", ";"),
    ("model.options=1", "write"),
    ("model.norm=batch model.mirror=true", "needs"),
    ("model.norm=batch method.whiten=true", "needs"),
    ("method.feature_length=5 method.feature_limit=5", "set "),
    ("method.head_start=learned train.ways=3", "set "),
    ("method.prior_weight=1-alpha", "needs"),
    ("episode.ways=100", "Set "),
    ("train.queries=50", "Set "),
]


def advised(attempt, mistake, turn):
    with pytest.raises(UserError) as refusal:
        attempt(*mistake)
    cures = re.findall(SETTING, str(refusal.value).partition(turn)[2])
    assert cures, refusal.value
    return cures


def plan(*overrides):
    settings = tiny_settings(*overrides)
    return make_plan(settings, single_process(settings))


@pytest.mark.parametrize(("mistake", "turn"), TRAINING)
def test_each_advised_setting_lets_training_start(mistake, turn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(build_method(tiny_settings()).backbone.net.state_dict(), "weights.pt")
    for cure in advised(plan, mistake.split(), turn):
        kept = [word for word in mistake.split() if word.partition("=")[0] != cure.partition("=")[0]]
        # Without any objective, there is no pretraining.
        plan(*kept, cure, *["pretrain.epochs=0"] * (cure == "pretrain.objectives=None"))


@pytest.mark.parametrize(
    ("network", "ways_out"), [("Flatten()", 1), ("Sequential(Flatten(), Linear(256, 8))", 2)]
)
def test_only_a_backbone_with_parameters_is_advised_to_train_them(network, ways_out, tmp_path):
    (tmp_path / "own.py").write_text(
        "from torch.nn import *\nfrom dist_msml.methods import FeatureMethod\n"
        f"def net(): return {network}\n"
        "class Fixed(FeatureMethod):\n"
        "    def classify(self, support, labels, query, ways, stages): return query[None, ..., :ways]\n"
    )
    own = tmp_path / "own.py"
    mistake = [f"model.backbone={own}:net", f"method.name={own}:Fixed", "model.options=None"]
    mistake += ["train.backbone=none", "pretrain.epochs=0"]
    cures = advised(plan, mistake, "set ")
    assert len(cures) == ways_out
    for cure in cures:
        plan(*mistake, cure)


def test_advice_to_evaluate_suits_a_finished_run(tmp_path):
    tiny_run(tmp_path, *UNTRAINED, "data.train_on=train+val", "model.norm=batch")
    for mistake, turn in (("eval.split=val", "set "), ("episode.queries=500", "Set ")):
        cure, *_ = advised(lambda *words: evaluate(tmp_path, *words), [mistake], turn)
        assert evaluate(tmp_path, mistake, cure)["episodes"] == 20
    with pytest.raises(UserError, match="no running statistics"):
        evaluate(tmp_path, "model.norm=frozen")


def test_a_run_that_diverges_is_advised_only_what_would_change_it(tmp_path):
    with pytest.raises(UserError, match="not finite") as refusal:
        tiny_run(tmp_path, "pretrain.epochs=0", "train.lr=1e30", "method.geometry=euclidean")
    assert "a lower train.lr" in str(refusal.value)
    assert not re.search("precision|retract", str(refusal.value))


def test_a_backbone_copied_with_its_settings_is_advised_its_preprocessing(tmp_path):
    tiny_run(tmp_path / "run", "train.steps=0")
    (tmp_path / "copy").mkdir()
    for name in ("config.yaml", "pretrained.safetensors"):
        shutil.copy(tmp_path / "run" / name, tmp_path / "copy")
    mistake = [f"pretrain.reuse={tmp_path / 'copy'}", "train.steps=0", "data.interpolation=bicubic"]
    (cure,) = advised(lambda *words: tiny_run(tmp_path / "refused", *words), mistake, "Add ")
    assert tiny_run(tmp_path / "again", *mistake, cure)["reused_hash"]


def test_adapt_takes_the_option_that_its_message_advises(tmp_path):
    tiny_run(tmp_path / "run", *UNTRAINED)
    learner = load(tmp_path / "run", "device=cpu")
    source = class_folders(
        tmp_path / "support", dict(zip(("cat", "dog", "test"), plain_classes(3).values(), strict=True))
    )
    with pytest.raises(UserError, match="options=") as refusal:
        learner.adapt(source)
    keep, ignore = re.findall(r"--\w+ test", str(refusal.value))
    assert learner.adapt(source, options=keep).classes == ["cat", "dog", "test"]
    assert learner.adapt(source, options=ignore).classes == ["cat", "dog"]


def texts():
    """The fixed words of each message in the product."""
    for path in (ROOT / "dist_msml").rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            if isinstance(call, ast.Call) and re.search(r"(Error|say|append)$", ast.unparse(call.func)):
                constants = (node.value for node in ast.walk(call) if isinstance(node, ast.Constant))
                yield from (text for text in constants if isinstance(text, str) and " " in text)


def test_every_setting_and_option_that_a_message_names_exists():
    keys = {*KEYS, *(f"method.{key}" for kind in METHODS.values() for key in kind.settings_type.model_fields)}
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    source = "".join(path.read_text() for path in (ROOT / "dist_msml").rglob("*.py"))
    options = {*re.findall(r'"(--[a-z-]+)"', source), "--val-classes", "--test-classes"}
    messages = " ".join(texts())
    named = set(re.findall(rf"(?<![\w.])(?:{sections})\.[a-z_]+(?:\.[a-z_]+)*", messages))
    files = (".safetensors", ".csv", ".yaml", ".json", ".txt")
    assert len(named) > 20
    assert not {key for key in named - keys if not (key.startswith(OPEN) or key.endswith(files))}
    assert not set(re.findall(r"(?<!\w)--[a-z][a-z-]+", messages)) - options
