"""Each part imports only those before it, also inside functions."""

import ast

import pytest

from tests.support import ROOT

ORDER = [
    "core",
    "settings",
    "data",
    "importers",
    "models",
    "methods",
    "runs",
    "evaluation",
    "training",
    "inference",
    "fitting",
    "reporting",
]
PACKAGE = ROOT / "dist_msml"


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 12))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_part_has_its_place_in_the_order():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ORDER)


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_those_before_it(part):
    allowed = tuple(f"dist_msml.{name}." for name in ORDER[: ORDER.index(part) + 1])
    names = [(path, f"{name}.") for path in (PACKAGE / part).rglob("*.py") for name in imported(path)]
    assert names
    assert not [
        (path, name) for path, name in names if name.startswith("dist_msml.") and not name.startswith(allowed)
    ]


def test_the_kernels_import_nothing_of_the_trainer():
    assert not [
        name for path in (ROOT / "kernels").rglob("*.py") for name in imported(path) if "dist_msml" in name
    ]


def test_the_trainer_the_evaluator_and_predict_know_no_method():
    modules = {path.stem for path in (PACKAGE / "methods").glob("*.py")} - {"base"}
    own = ("dist_msml.methods.METHODS", *(f"dist_msml.methods.{name}." for name in modules))
    files = [
        path
        for part in ("runs", "evaluation", "training", "inference")
        for path in (PACKAGE / part).rglob("*.py")
    ]
    assert not [(path, name) for path in files for name in imported(path) if f"{name}.".startswith(own)]
