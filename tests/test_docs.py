"""The manual's commands and Python examples run, shortened, on generated glyphs. Its links lead somewhere.

Blocks marked `bash`, `console` or `python` are run. Those marked `sh` need a cluster, a service or minutes.
"""

import re
import shlex
import shutil

import pytest

import dist_msml
from dist_msml import cli
from dist_msml.data.dataset import open_dataset
from dist_msml.models.timm_models import TimmModel
from dist_msml.settings import recipes
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MOST = {"pretrain.epochs": 1, "train.ways": 5, "train.queries": 2, "train.tasks_per_step": 2}
MOST_BY_DEFAULT_TOO = {"train.steps": 1, "episode.queries": 2, "eval.episodes": 2, "eval.val_episodes": 2}
SMALL = {"data.size": 28, "data.resize": 28, "wandb.mode": "disabled"}
TWO_BLOCKS = {"depth": 2, "init_values": 1.0}  # of a DINOv2 that is never downloaded


def shortened(values):
    values = (
        values | SMALL | {key: min(values.get(key, most), most) for key, most in MOST_BY_DEFAULT_TOO.items()}
    )
    values |= {
        key: min(values[key], most)
        for key, most in (MOST | {"episode.shots": 5, "episode.ways": 5}).items()
        if values.get(key)
    }
    if values.get("model.backbone", "").startswith("wrn"):
        values["model.backbone"] = "wrn-10-1"
    if values.get("model.backbone") == "resnet12":
        values["model.options.width"] = 4
    return values


@pytest.fixture(scope="module", autouse=True)
def _shortened():
    whole, create = recipes.from_values, TimmModel._create
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipes, "from_values", lambda values: whole(shortened(values)))
        patch.setattr(TimmModel, "_create", lambda own, _, options: create(own, False, options | TWO_BLOCKS))
        yield


@pytest.fixture(scope="module")
def files(tmp_path_factory, _shortened):
    """What the pages take for granted: photos, prepared benchmarks and finished runs."""
    root, glyphs = tmp_path_factory.mktemp("manual"), open_dataset("synthetic")
    images = glyphs.files("test")
    for number, entry in enumerate(glyphs.stored_classes("test")[:19]):
        for at, (_, content) in zip(range(entry.count), images, strict=False):
            place = "new" if at == 10 else "more" if number == 18 else "photos"
            path = (
                root
                / place
                / ("" if at == 10 else entry.name)
                / f"{number:04d}{'a' * (at < 10) * (at + 1)}.jpg"
            )
            if at <= 10:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
    (root / "labelled").symlink_to("photos")
    (root / "examples").symlink_to(ROOT / "examples")
    cli.main(["prepare", str(root / "photos"), "--out", str(root / "prepared")])
    (root / "data").mkdir()
    for name in ("omniglot", "mini-imagenet", "cifar-fs", "birds"):
        (root / "data" / name).symlink_to("../prepared")
    for name in ("mine", "other"):
        dist_msml.run(
            "demo", f"data.path={root / 'prepared'}", f"run.dir={root / 'runs' / name}", f"seed={len(name)}"
        )
    return root


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


def commands(language, text):
    lines = text.replace("\\\n", " ").splitlines()
    for line in [line[2:] for line in lines if line.startswith("$ ")] if language == "console" else lines:
        line = re.sub(r"^torchrun \S+ -m dist_msml\.", "dist-msml ", line.partition(" > ")[0])
        program, *words = shlex.split(line, comments=True)
        assert program == "dist-msml", line
        if words[0] != "prepare" or words[1] not in ("omniglot", "mini-imagenet", "cifar-fs"):
            yield words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", symlinks=True))
    for language, text in blocks(page, "bash", "console", "python"):
        if language == "python":
            if text.startswith("# file: "):
                (tmp_path / "work" / text.split()[2]).write_text(text)
            exec(compile(text, page.name, "exec"), {"__name__": "manual"})
        else:
            for words in commands(language, text):
                cli.main(words)
    for _, text in blocks(page, "sh"):
        assert all((ROOT / path).exists() for path in re.findall(r"(?:launch|configs)/[\w./]+", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], (
                target
            )
