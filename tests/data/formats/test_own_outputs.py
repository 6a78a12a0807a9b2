"""dirl's own outputs are not data, wherever they are and whatever they are named."""

import shutil
from pathlib import Path

import numpy as np

from dirl.data.formats.names import list_files
from dirl.data.role import TARGET
from dirl.report.figures import save_png
from scenes import collect_messages, list_labelled_boxes, list_with_report, save_file

PIXELS = np.zeros((16, 16, 3), np.uint8)


def test_figures_are_skipped_and_a_class_named_runs_is_read():
    for name in ("runs", "walks"):
        save_file(f"set/{name}/0.png", 0)
    save_file("set/runs/run.json", {"versions": {"camera": "1.0"}})
    Path("set/checks").mkdir()
    for name in ("checks/sheet.png", "runs/1.png", "to_label.png"):
        save_png(Path("set", name), PIXELS)
    assert list_labelled_boxes("set") == [("runs",), ("walks",)]
    assert "own outputs" in collect_messages("set")
    assert "empty directories" not in collect_messages("set")
    assert len(list_with_report("set/to_label.png", TARGET)[0]) == 1


def test_the_outputs_of_each_command_are_skipped(run, cli):
    save_file("set/0.png", 0)
    shutil.copytree(run, "set/first")
    assert cli("eval", run, "test", "--out", "set/scores").exit_code == 0
    assert cli("shift", "test", "test", "--run", run, "--out", "set/gap").exit_code == 0
    assert cli("suggest", run, "--out", "set/to_label.csv").exit_code == 0
    assert list_files(Path("set")) == ["0.png", "to_label.csv", "to_label.html"]
    save_file("set/labels.csv", "path,label\n0.png,a")
    assert list_labelled_boxes("set") == [("a",)]


def test_the_cache_is_skipped(monkeypatch):
    monkeypatch.setenv("DIRL_CACHE", "set/cache")
    save_file("set/cache/renders/0.png", 0)
    assert (list_files(Path("set")), list_files(Path("set/cache/renders"))) == ([], ["0.png"])
