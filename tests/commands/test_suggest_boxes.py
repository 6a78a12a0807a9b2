"""`suggest` for a detector."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import dirl
import toy
import toy_detection
from browser import download_table, label_group, list_displayed_paths, needs_chromium, open_page
from dirl.active_learning.box_queries import overlaps_any
from dirl.data.samples import Box


@pytest.fixture
def detector_directory(tmp_path):
    return toy_detection.save_untrained_run(tmp_path)


def parse_box(row):
    return Box(*(float(row[column]) for column in Box._fields))


def test_groups_are_the_detectors_boxes_and_those_under_the_threshold_are_unknown(detector_directory):
    scores = [item.confidence for item in dirl.load_run(detector_directory, threshold=0).predict("frames")]
    run = dirl.load_run(detector_directory, threshold=float(np.median(scores)))
    suggestions = dirl.suggest(run, 6, "to_label.csv")
    labels = {(Path(item.path).name, item.box): item.label for item in run.predict("frames")}
    predicted = [
        {labels.get((Path(sample.path).name, sample.box), "unknown") for sample in group}
        for group in suggestions.groups
    ]
    assert predicted == [{row["predicted"]} for row in toy.read_rows("to_label.csv")]
    assert {"unknown"} < set().union(*predicted)


def test_frames_in_memory_and_frames_without_boxes(detector_directory):
    frames = np.stack([np.array(Image.open(file)) for file in sorted(Path("frames").iterdir())])
    suggestions = dirl.suggest(dirl.load_run(detector_directory), 3, "to_label.csv", frames)
    assert suggestions.from_python == ["data.target"]
    assert all(int(sample.path) < len(frames) and sample.box for sample in suggestions.samples)
    run = dirl.load_run(detector_directory)
    run.model.dense_head.class_output.bias.fill_(-30)
    with pytest.raises(dirl.DirlError, match="finds no unlabelled box"):
        dirl.suggest(run, 3, "empty.csv")


@needs_chromium
def test_the_pages_csv_updates_the_detector_and_answered_boxes_are_not_suggested_again(cli, detector_directory):
    assert cli("suggest", detector_directory, "--count", 5, "--out", "to_label.csv").exit_code == 0
    with open_page("to_label.html") as page:
        expect(page.locator("#help")).to_contain_text("A label also confirms the box")
        expect(page.locator("#spot")).to_be_hidden()
        for label in ("ring", "unknown"):
            label_group(page, [label] * len(list_displayed_paths(page)))
        page.keyboard.press("s")
        rows = download_table(page)
        arguments = shlex.split(page.locator("#saved .command").inner_text())[1:]
    assert {row["label"] for row in rows} == {"ring", "unknown", ""}

    result = cli(*arguments, "detection.threshold=0.001")
    assert result.exit_code == 0, result.stderr
    trained = toy.read_rows("run_v2/labelled.csv")
    assert {(row["path"], row["label"], parse_box(row)) for row in trained} == {
        (row["path"], row["label"], parse_box(row)) for row in rows if row["label"]
    }
    for group in dirl.suggest(dirl.load_run("run_v2"), 100, "second.csv").groups:
        for sample in group:
            assert not overlaps_any(sample.box, [parse_box(row) for row in rows if row["path"] == sample.path])
