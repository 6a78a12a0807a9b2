import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_includes_recipes_and_dataset_cards_and_trains_in_an_empty_directory(tmp_path):
    site, empty_directory = tmp_path / "site", tmp_path / "empty"
    empty_directory.mkdir()
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site, wheel]
    subprocess.run(install, check=True)
    options = {"cwd": empty_directory, "env": os.environ | {"PYTHONPATH": str(site)}, "check": True}
    print_recipe_directory = [
        sys.executable,
        "-c",
        "from dirl.recipe.bundled import BUNDLED_DIRECTORY; print(BUNDLED_DIRECTORY)",
    ]
    assert str(site) in subprocess.run(print_recipe_directory, **options, capture_output=True, text=True).stdout

    (command,) = site.glob("*/dirl-train*")
    overrides = "train.steps=150", "baselines=[]", "model.width=8", "log={snapshots: 1, embedded: 30}"
    batch_sizes = "train.batch={source: 32, labelled: 32, unlabelled: 16}"
    subprocess.run([command, "recipes/digits_semi.yaml", *overrides, batch_sizes], **options)
    test = json.loads((empty_directory / "runs/digits_semi/metrics.json").read_text())["test"]
    assert test["count"] == 597
    assert test["accuracy"] > 0.7
