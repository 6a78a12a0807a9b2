import csv
import shutil
from pathlib import Path

import pytest

import dirl
import toy
import toy_detection
from dirl.errors import DirlError


def read_boxes(run_directory):
    rows = toy.read_rows(Path(run_directory, "labelled.csv"))
    return sorted((Path(row["path"]).stem, row["label"], float(row["x"])) for row in rows)


def test_edited_boxes_accumulate_while_parts_are_removed_and_added(cli):
    parent = toy_detection.save_untrained_run(".", "train.steps=2", "detection.threshold=0.1")
    assert cli("predict", parent, "frames", "--out", "boxes.csv").exit_code == 0
    with pytest.raises(DirlError, match="no edited rows"):
        dirl.update_run(parent, "boxes.csv")
    rows = toy.read_rows("boxes.csv")
    rejected, moved = (next(row for row in rows if Path(row["path"]).stem == stem) for stem in ("000", "001"))
    rejected["unknown"] = "true"
    moved |= {"label": "ring", "x": 10, "y": 10, "w": 30, "h": 30}
    with open("boxes.csv", "w", newline="") as stream:
        (writer := csv.DictWriter(stream, rows[0])).writeheader()
        writer.writerows(rows)
    result = cli("update", parent, "--labels", "boxes.csv", "data.test=frames.json", "--out", "first")
    assert "parent run" in result.stdout, result.output
    assert read_boxes("first") == [("000", "unknown", float(rejected["x"])), ("001", "ring", 10)]

    Path("moved.csv").write_text(f"path,label,x,y,w,h\n{moved['path']},disc,12,10,30,30\n")
    assert dirl.update_run("first", "moved.csv", remove="square", out="second").classes == ["disc", "ring"]
    assert read_boxes("second") == [("000", "unknown", float(rejected["x"])), ("001", "disc", 12)]

    shutil.copytree("renders/square", "plate")
    assert dirl.update_run("second", add="plate", out="third").classes == ["disc", "plate", "ring"]
    assert read_boxes("third") == [("001", "disc", 12)]


def test_the_detections_of_a_removed_part_are_labelled_unknown():
    parent = toy_detection.save_untrained_run(".", "train.steps=2", "detection.threshold=0.1")
    predictions = [*dirl.load_run(parent).predict("frames")]
    name = predictions[0].label
    dirl.update_run(parent, remove=name, out="next")
    expected = [(Path(item.path).stem, "unknown", item.box.x) for item in predictions if item.label == name]
    assert read_boxes("next") == sorted(expected)
