import pytest
import yaml
from jsonschema import Draft202012Validator

from dist_msml.core.errors import UserError
from dist_msml.keys import reference_page
from dist_msml.methods import METHODS, resolve
from dist_msml.settings import recipes
from dist_msml.settings.identity import differences, fingerprint
from dist_msml.settings.recipes import recipe_names, to_yaml
from dist_msml.settings.reference import json_schema, keys_of
from dist_msml.settings.values import known_keys
from tests.support import ROOT

PROMISED = """demo msml_mini msml_mini_cpu msml_paper_1shot msml_paper_5shot msml_omniglot
msml_cifar_fs msml_cifar_fs_cpu msml_dinov2
metasgd_omniglot metasgd_paper"""


def load_settings(*arguments):
    return resolve(recipes.load_settings(*arguments))


def test_the_promised_recipes_exist():
    assert set(PROMISED.split()) <= set(recipe_names())


@pytest.mark.parametrize("recipe", recipe_names())
def test_a_recipe_survives_being_written_out(recipe, tmp_path):
    settings = load_settings(recipe)
    (tmp_path / "config.yaml").write_text(to_yaml(settings.model_dump()))
    assert load_settings(tmp_path / "config.yaml") == settings


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if "_paper" not in name])
def test_only_paper_recipes_are_transductive_or_train_on_validation_classes(recipe):
    settings = load_settings(recipe)
    assert settings.model.norm != "batch"
    assert settings.data.train_on == "train"


def test_overrides_as_a_sweep_agent_writes_them():
    settings = load_settings(
        "demo",
        [
            "--train.lr=1e-05",
            "--method.retract=True",
            "--method.feature_length=None",
            "--method.stages=[1, 2, 20]",
        ],
    )
    assert settings.train.lr == 1e-5
    assert settings.method.retract
    assert settings.method.feature_length is None
    assert settings.method.stages == [1, 2, 20]


@pytest.mark.parametrize("text", ["a b", "[x]", "007", 'it\'s "so"', "a: b", "#1", "a=b", "no", "résumé"])
def test_a_path_stays_as_it_was_typed(text, tmp_path):
    (tmp_path / "saved.yaml").write_text(
        to_yaml(load_settings("demo", [f"run.dir={text}"]).model_dump()), encoding="utf-8"
    )
    assert load_settings(tmp_path / "saved.yaml").run.dir == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("episode.shot=5", "Did you mean episode.shots"),
        ("shots=5", "Did you mean episode.shots"),
        ("trian.steps=5", "Did you mean train.steps"),
        ("train=5", "no setting 'train'"),
        ("train.steps", "KEY=VALUE"),
        ("train.steps=-1", "train.steps=-1: .*greater than or equal to 0"),
        ("train.steps=many", "train.steps='many': .*integer"),
        ("train.lr=nan", "finite"),
        ("precision=fp16", "'auto', 'fp32' or 'bf16'"),
        ("method.steps=7", r"must ascend and end at method.steps \(7\)"),
        ("method.stage_weights=[1]", "one weight for each stage"),
        ("method.stages=[1,", "cannot read the value"),
        ("data.mean=[1, 2]", "2 values for 1 channel"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_settings("demo", [override])


def test_a_misspelt_recipe_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean msml_omniglot"):
        load_settings("msml_omniglott")


def test_a_file_saved_on_windows_extends_a_recipe(tmp_path):
    (tmp_path / "mine.yaml").write_bytes(
        b"\xef\xbb\xbfextends: demo\r\ntrain:\r\n  lr: 3e-4\r\nepisode.shots: 2\r\n"
    )
    changed = differences(load_settings("demo"), load_settings(tmp_path / "mine.yaml"))
    assert changed == {"train.lr": (1e-3, 3e-4), "episode.shots": (1, 2)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {step: 3}", "Did you mean train.steps"),
        ("extends: mine.yaml", "extends itself"),
        ("- 1", "key: value"),
        ("a: [", "not valid YAML"),
        ("format_version: 3\nnew_key: 1", "upgrade"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings(tmp_path / "mine.yaml")


def test_validation_classes_cannot_be_both_trained_on_and_scored():
    with pytest.raises(UserError, match="trained on"):
        load_settings("msml_paper_1shot", ["eval.split=val"])


def test_every_key_is_described_and_the_reference_page_is_current():
    own = [key for kind in METHODS.values() for key in keys_of(kind.settings_type, "method.")]
    assert {key.name for key in keys_of()} == set(known_keys())
    assert not [key.name for key in [*keys_of(), *own] if not key.meaning or key.meaning.startswith("One of")]
    assert (ROOT / "docs/keys.md").read_text() == "\n\n".join(reference_page()) + "\n"


def test_the_schema_accepts_every_recipe_and_finds_mistakes():
    schema = Draft202012Validator(json_schema({name: kind.settings_type for name, kind in METHODS.items()}))
    for recipe in (ROOT / "configs").glob("*.yaml"):
        schema.validate(yaml.safe_load(recipe.read_bytes()))
    for mistake in {"episode": {"shot": 5}}, {"precision": "fp16"}, {"method": {"geometry": "flat"}}:
        assert not schema.is_valid(mistake)


@pytest.mark.parametrize(
    ("name", "kept", "off"),
    [
        ("msml", {"steps": 2, "whiten": True, "feature_length": 10}, ["feature_limit", "metric"]),
        ("metasgd", {"steps": 2, "feature_length": 10}, ["whiten", "feature_limit", "metric"]),
        ("protonet", {"metric": "cosine"}, ["whiten", "feature_length", "steps"]),
        (
            f"{ROOT}/examples/matching.py:Matching",
            {"options": {"sharpness": 2}},
            ["whiten", "feature_length", "steps"],
        ),
    ],
)
def test_version_1_keeps_the_keys_that_its_method_used(name, kept, off, tmp_path):
    text = (ROOT / "tests/formats/v1/finished/config.yaml").read_text().replace("name: msml", f"name: {name}")
    (tmp_path / "old.yaml").write_text(
        text.replace("  options: {}", "  options: {sharpness: 2}\n  feature_limit: 3")
    )
    own = load_settings(tmp_path / "old.yaml").method.model_dump()
    assert kept.items() <= own.items() and not any(map(own.get, off))


def test_a_folders_name_comes_from_the_values_that_differ_from_the_defaults():
    def name(*overrides):
        return fingerprint(load_settings("demo", overrides), "data")

    assert name() == name("method.retract=false", "method.backend=torch", "pretrain.objectives.classes=1")
    assert len({name(), name("method.retract=true"), name("seed=1"), name("method.feature_length=None")}) == 4
