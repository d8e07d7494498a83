"""The options and commands that a message about data advises are taken from its text, and followed."""

import re
import shlex

import pytest

from dist_msml import prepare as entry
from dist_msml.core.errors import UserError
from dist_msml.data.dataset import open_dataset
from dist_msml.importers.support import read_with_options
from tests.data import layouts
from tests.data.layouts import encoded, members, pictures, plain_classes, put, put_tar, samples

OPTION = r"--[a-z-]+[a-z](?: (?:'[^']+'|\S+/\S*\w|\d(?: \d)*))?"
CLASSES = plain_classes(8)


def names(dataset):
    return set().union(*members(dataset).values())


def stray_folder(root):
    layouts.class_folders(root, CLASSES)
    put(root / "tr0" / "tr1" / "0.png", encoded(pictures(seed=1)["train"]["tr0"][0]))
    return root


def hidden_split(root):
    splits = pictures()
    return layouts.split_folders(root, {"train": splits["train"], "holdout": splits["test"]})


def archives(root):
    for number, images in enumerate(CLASSES.values()):
        files = [(f"{i}.png", encoded(image)) for i, image in enumerate(images)]
        put_tar(root / f"shard-{number:06}.tar", files)
    return root


def shared_labels(root):
    return layouts.split_folders(root, {"train": CLASSES, "test": pictures(8, 0, 0, seed=1)["train"]})


def unreadable(root):
    put(layouts.class_folders(root, CLASSES) / "tr0" / "cut.png", encoded(CLASSES["tr0"][0])[:60])
    return root


def few_classes(root):
    return layouts.class_folders(root, plain_classes(3))


@pytest.mark.parametrize(
    "make", [stray_folder, hidden_split, archives, shared_labels, unreadable, few_classes]
)
def test_each_advised_option_lets_prepare_finish(make, tmp_path, prepare, refused):
    source = make(tmp_path / "source")
    options = re.findall(OPTION, refused(source))
    assert options
    for option in options:
        assert len(names(prepare(source, *shlex.split(option)))) > 1


def test_leaving_out_a_stray_folder_keeps_the_class_of_its_name(tmp_path, prepare, refused):
    source = stray_folder(tmp_path / "source")
    *_, ignore = re.findall(OPTION, refused(source))
    assert names(prepare(source, *shlex.split(ignore))) == set(CLASSES)


def test_one_class_is_not_advised_a_split(tmp_path, refused):
    assert "--" not in refused(layouts.class_folders(tmp_path / "source", plain_classes(1)))


def test_the_command_for_an_unprepared_folder_prepares_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = layouts.class_folders(tmp_path / "my photos", CLASSES)
    with pytest.raises(UserError) as refusal:
        open_dataset(str(source))
    entry.main(shlex.split(re.search(r"dist_msml\.prepare (.*)", str(refusal.value))[1]))
    assert names(open_dataset("DIR")) == set(CLASSES)


def test_python_takes_the_options_that_its_messages_advise(tmp_path):
    source = stray_folder(tmp_path / "source")
    with pytest.raises(UserError, match="options=") as refusal:
        read_with_options(source, ())
    *_, ignore = re.findall(OPTION, str(refusal.value))
    for options in (ignore, shlex.split(ignore)):
        assert sum(map(len, read_with_options(source, options).values())) == len(samples(CLASSES))
    with pytest.raises(UserError, match="--colour"):
        read_with_options(source, "--colour red")
