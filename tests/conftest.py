import shutil
import sys

import pytest
import torch
from typer.testing import CliRunner

import toy
from dirl.cli.app import app


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    """Each test has its own working directory and cache, and a seeded torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DIRL_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)


@pytest.fixture
def data(tmp_path):
    """Overrides for a source, a target with two shots, and a test set."""
    toy.save_npz(tmp_path / "source.npz", *toy.make_shapes(60))
    toy.save_npz(tmp_path / "target.npz", *toy.make_shapes(45, seed=1, real=True))
    toy.save_npz(tmp_path / "test.npz", *toy.make_shapes(30, seed=2, real=True))
    return ["data.source=source.npz", "data.target=target.npz", "data.test=test.npz", "data.shots=2"]


@pytest.fixture(scope="session")
def _trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("DIRL_CACHE", str(directory / ".cache"))
        splits = {"source": (150, 0, False), "target": (150, 1, True), "test": (60, 2, True)}
        for name, (count, seed, real) in splits.items():
            toy.save_class_directories(
                directory / name, *toy.make_shapes(count, seed, real=real), classes=toy.SPECIAL_NAMES
            )
        log_override = "log={snapshots: 2, curve_points: 10, report: true}"
        settings = "data.shots=2", "train={steps: 200, lr: 0.02}", "baselines=source_only", "output=run", log_override
        toy.fit(*(f"data.{name}={name}" for name in splits), *settings)
    return directory


@pytest.fixture
def run(_trained_directory, tmp_path):
    """A copy of a trained run whose class names need escaping. Its test images are in `test`."""
    shutil.copytree(_trained_directory / "test", tmp_path / "test")
    return shutil.copytree(_trained_directory / "run", tmp_path / "run")


@pytest.fixture
def cli():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
