import re
from pathlib import Path

import pytest

import dirl

LAYERS = [
    ["storage", "ops"],
    ["recipe"],
    ["data"],
    ["models", "transforms", "rendering"],
    ["pseudo_labels", "adapt"],
    ["inference", "metrics"],
    ["runs", "report"],
    ["training"],
    ["autoconfig"],
    ["classification", "detection"],
    ["active_learning", "deployment"],
    ["commands", "cli"],
]
PACKAGES = [package for layer in LAYERS for package in layer]
ROOT = Path(dirl.__file__).parent


def test_every_package_has_a_layer():
    assert {file.parent.name for file in ROOT.glob("*/__init__.py")} == set(PACKAGES)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_from_the_packages_before_it(package):
    allowed = {"errors", *PACKAGES[: PACKAGES.index(package) + 1]}
    for file in (ROOT / package).rglob("*.py"):
        assert set(re.findall(r"(?:from|import) dirl\.(\w+)", file.read_text("utf-8"))) <= allowed, file
