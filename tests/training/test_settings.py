import pytest

from dist_msml.core.errors import UserError
from dist_msml.settings.recipes import differences, known_keys, load_settings, recipe_names, to_yaml
from tests.support import ROOT

PROMISED = """demo msml_mini msml_mini_cpu msml_paper_1shot msml_paper_5shot msml_omniglot
metasgd_omniglot metasgd_paper"""


def test_the_promised_recipes_exist():
    assert set(PROMISED.split()) <= set(recipe_names())


@pytest.mark.parametrize("recipe", recipe_names())
def test_a_recipe_survives_being_written_out(recipe, tmp_path):
    settings = load_settings(recipe)
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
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
        to_yaml(load_settings("demo", [f"run.dir={text}"])), encoding="utf-8"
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
        ("format_version: 2\nnew_key: 1", "upgrade"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings(tmp_path / "mine.yaml")


def test_validation_classes_cannot_be_both_trained_on_and_scored():
    with pytest.raises(UserError, match="trained on"):
        load_settings("msml_paper_1shot", ["eval.split=val"])


def test_the_manual_lists_every_setting():
    page = (ROOT / "docs" / "settings.md").read_text()
    shared = {key.replace("pretrain.", "train.") for key in known_keys() if ".augment." in key}
    missing = [key for key in known_keys() if f"`{key}`" not in page and ".augment." not in key]
    missing += [key for key in shared if f"`{key.rpartition('.')[2]}`" not in page]
    assert not missing
