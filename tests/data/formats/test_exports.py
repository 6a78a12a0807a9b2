"""The exports of Roboflow, Hugging Face and other tools are read exactly, or are named. None is read in part."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

from dirl.data.role import LABELLED, TARGET, TEST
from scenes import (
    SCENES,
    WRITERS,
    collect_messages,
    encode_rle,
    list_labelled_boxes,
    list_with_report,
    make_mask,
    save_file,
    save_json_lines,
)

EXPECTED = sorted(item for scene in SCENES for item in scene)


@pytest.fixture(autouse=True)
def images():
    for index in range(3):
        save_file(f"images/{index}.png", index)


def list_labels(path, *role, **config):
    samples, report = list_with_report(path, *role, **config)
    assert report.problems == []
    return [sample.label for sample in samples]


def make_coco(*annotations, supercategory="parts"):
    return {
        "images": [{"id": 1, "file_name": "0.png"}],
        "categories": [{"id": 1, "name": "disc", "supercategory": supercategory}],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation for annotation in annotations],
    }


def make_rle(*box):
    return {"counts": encode_rle(make_mask(*box).T), "size": [64, 96]}


@pytest.mark.parametrize(
    "name", ["createml-roboflow", "keras_yolo-directory", "roboflow_csv-retinanet", "imagefolder-lists"]
)
def test_each_role_reads_its_split_with_boxes(name):
    WRITERS[name]("set/train", SCENES[:2])
    WRITERS[name]("set/valid", SCENES[2:])
    assert list_labelled_boxes("set") == list_labelled_boxes("set", TARGET) == sorted(SCENES[0] + SCENES[1])
    assert list_labelled_boxes("set", TEST) == SCENES[2]


@pytest.mark.parametrize(
    ("prefix", "suffix"),
    [
        (
            "detect a ; b c",
            "<loc0256><loc0128><loc0768><loc0512> a ; <loc0000><loc0000><loc0512><loc0256><seg001><seg127> b c",
        ),
        ("<OD>", "a<loc_125><loc_250><loc_500><loc_750>b c<loc_0><loc_0><loc_250><loc_500>"),
    ],
)
def test_location_tokens_are_boxes(prefix, suffix):
    records = [
        {"image": "0.png", "prefix": prefix, "suffix": suffix},
        {"image": "1.png", "prefix": prefix, "suffix": ""},
    ]
    save_json_lines("images/_annotations.train.jsonl", records)
    save_json_lines("images/_annotations.valid.jsonl", [records[0] | {"image": "2.png"}])
    assert list_labelled_boxes("images") == [("a", 12, 16, 36, 32), ("b c", 0, 0, 24, 32)]
    assert {Path(sample.source).name for sample in list_with_report("images", TEST)[0]} == {"2.png"}
    save_json_lines("images/_annotations.valid.jsonl", [records[0] | {"suffix": suffix + "<loc_1>"}])
    assert "valid.jsonl, line 1, is not PaliGemma" in collect_messages("images")


def test_multi_label_csv_gives_the_images_that_have_one_class():
    save_file("images/3.png", 3)
    rows = "0.png, 1, 0, 0\n1.png, 0, 1, 0\n2.png, 1, 1, 0\n3.png, 0, 0, 1"
    save_file("images/_classes.csv", f"filename, left, tag, Unlabeled\n{rows}")
    assert list_labels("images") == list_labels("images/_classes.csv") == ["left", "tag"]
    assert list_labels("images", TARGET) == ["left", "tag", None, None]
    assert re.search(r"several classes.*2\.png", collect_messages("images"))
    save_file("images/_classes.csv", f"filename, first class, second class, Unlabeled\n{rows}")
    assert list_labels("images") == ["first class", "second class"]
    assert list_labels(save_file("a.csv", "path,good,bad\nimages/0.png,0,1\nimages/1.png,1,0")) == ["bad", "good"]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_imagefolder_labels_override_directories_and_captions_do_not(suffix):
    def save_metadata(key):
        records = [{"file_name": f"batch_{index}/0.png", key: name} for index, name in enumerate("ab")]
        lines = [f"file_name,{key}", *(",".join(record.values()) for record in records)]
        save_file(f"set/metadata{suffix}", "\n".join(lines if suffix == ".csv" else map(json.dumps, records)))

    for index in range(2):
        save_file(f"set/batch_{index}/0.png", index)
    save_metadata("label")
    assert list_labels("set") == list_labels("set", TARGET) == list_labels(f"set/metadata{suffix}") == ["a", "b"]
    save_metadata("text")
    assert list_labels("set") == ["batch_0", "batch_1"]
    assert f"metadata{suffix}" in collect_messages("set")
    assert list_labels("set", columns={"label": "text"}) == ["a", "b"]


@pytest.mark.parametrize(
    ("bbox", "role", "expected"),
    [([10, 20, 30, 50], "xyxy", (10, 20, 20, 30)), ([0.5, 0.5, 0.25, 0.5], "cx", (36, 16, 24, 32))],
)
def test_ambiguous_imagefolder_boxes_are_reported_with_a_remedy_that_works(bbox, role, expected):
    save_json_lines("images/metadata.jsonl", [{"file_name": "0.png", "objects": {"bbox": [bbox], "category": [7]}}])
    assert f"data.columns.{role}=objects" in collect_messages("images")
    assert list_labelled_boxes("images", columns={role: "objects"}) == [("7", *expected)]


UNKNOWN_FILES = [
    ("a.json", [{"image": "0.png", "label": "a", "x": 1, "y": 2, "w": 30, "h": 40}], "unknown JSON"),
    ("a.json", [{"image": "0.png", "annotations": [{"label": "a", "bbox": [1, 2, 30, 40]}]}], "unknown JSON"),
    ("a.json", {"annotations": {"0.png": [{"label": "a", "x": 0.1, "y": 0.1, "x2": 0.5, "y2": 0.5}]}}, "unknown JSON"),
    ("a.json", {"0.png": {"regions": [{"shape_attributes": {"name": "rect"}}]}}, "VGG"),
    ("0.json", {"image": {"file_name": "0.png"}, "annotations": [{"segmentation": {}}]}, "SAM 2"),
    ("a.json", make_coco({"rbox": [1, 2, 30, 40, 0.5]}), "'rbox' in place of bbox"),
    ("a.json", make_coco({"bbox": [1, 2, 30, 40, 0.5]}), "is rotated"),
    ("a.json", {"images": [{"id": 1, "file_name": "0.png", "boxes": [[1, 2, 3, 4]]}]}, "their own 'boxes'"),
    ("a.jsonl", {"messages": [{"content": [{"image_url": {"url": "0.png"}}]}]}, "OpenAI"),
    ("a.jsonl", {"image": "0.png", "label": "a", "shapes": [{"points": [1, 2, 30, 40]}]}, "Export them as COCO"),
    ("metadata.jsonl", {"file_name": "0.png", "objects": {"polygon": [[1, 2, 3, 4]]}}, "'bbox' is missing"),
    ("a.manifest", {"source-ref": "0.png"}, "SageMaker"),
    ("a.tfrecord", "binary", "TFRecord"),
    ("a.xml", '<dataset><image file="0.png"><box top="1"/></image></dataset>', "unknown XML"),
    ("a.csv", "TRAIN,gs://bucket/0.png,a,0.1,0.1,,,0.5,0.5,,", "AutoML"),
    ("_classes.csv", "Pixel Value, Class\n0, background\n1, a", "semantic segmentation"),
    ("a.csv", 'image,label\n0.png,"[{""name"": ""a"", ""box"": [1, 2, 30, 40]}]"', "holds coordinates"),
    ("a.csv", "image,label\n0.png,\"['a', 'b']\"", "several classes"),
]


@pytest.mark.parametrize(("name", "content", "cause"), UNKNOWN_FILES)
def test_unknown_annotations_are_named_and_give_no_samples(name, content, cause):
    file = save_file(f"images/{name}", content)
    for entry in (file, "images"):
        samples, report = list_with_report(entry)
        assert samples == []
        assert name in report.problems[0]
        assert cause in report.problems[0]
    assert len(list_labels("images", TARGET, target_format="folder")) == 3


@pytest.mark.parametrize("line", ["0.png 1 2 30 40 a", "0.png a 1,2,30,40", "0.png 1,2,30,40,a", "0.png 50,2,30,40,0"])
def test_coordinates_in_a_path_list_are_not_class_names(line):
    samples, report = list_with_report(save_file("images/list.txt", line))
    assert (samples, "list.txt" in report.problems[0]) == ([], True)


@pytest.mark.parametrize("row", ["0.png,0,0.2,0.3,0.5,0.4", "0.png,50,2,30,40,a"])
def test_six_columns_without_a_header_are_not_always_retinanet(row):
    samples, report = list_with_report(save_file("images/a.csv", row))
    assert (samples, "Start it with a header" in report.problems[0]) == ([], True)


def test_names_with_numbers_or_brackets_are_class_names():
    names = ["10-20-30-40", "[3 mm]", "M6 x 1.0 x 20 x 3"]
    rows = "".join(f"images/{index}.png,{name}\n" for index, name in enumerate(names))
    assert list_labels(save_file("a.csv", f"path,label\n{rows}")) == names


def test_an_empty_list_is_no_class():
    region = {"x": 0, "y": 0, "width": 50, "height": 50, "rectanglelabels": ["a"]}
    cell = json.dumps([region | {"original_width": 96, "original_height": 64}]).replace('"', '""')
    save_file("a.csv", f'image,label\nimages/0.png,[]\nimages/1.png,"{cell}"')
    assert list_labelled_boxes("a.csv") == [("a", 0, 0, 48, 32)]
    assert list_labels(save_file("b.csv", "image,label\nimages/0.png,[]\nimages/1.png,['a']"), TARGET) == [None, "a"]


def test_rejected_predictions_are_not_labels():
    rows = "images/0.png,a,0.9,0.4,false\nimages/1.png,a,0.6,2.5,TRUE\nimages/2.png,unknown,0.6,2.5,true"
    save_file("p.csv", f"path,label,confidence,novelty,unknown\n{rows}")
    assert list_labels("p.csv", LABELLED) == ["a", "unknown"]
    assert list_labels("p.csv", TARGET) == ["a", None, "unknown"]
    assert "1 rows of" in collect_messages("p.csv", LABELLED)


@pytest.mark.parametrize(("supercategory", "box_count"), [("common-objects", 2), ("parts", 1)])
def test_only_the_masks_of_supervision_are_not_crowds(supercategory, box_count):
    mask = {"bbox": [6, 10, 30, 28], "segmentation": make_rle(6, 10, 30, 28), "iscrowd": 1}
    save_file("a.json", make_coco({"bbox": [1, 2, 30, 40]}, mask, supercategory=supercategory))
    assert len(list_labelled_boxes("a.json")) == box_count


def test_conflicting_yolo_names_are_reported_and_the_yaml_file_selects_its_own():
    WRITERS["yolo-ultralytics"]("set", SCENES)
    save_file("set/labels/train/classes.txt", "Disc\nwedge\nunused")
    assert list_labelled_boxes("set") == EXPECTED
    save_file("set/labels/train/classes.txt", "wedge\ndisc")
    assert re.search(r"data\.yaml.*classes\.txt", list_with_report("set")[1].problems[0])
    assert list_labelled_boxes("set/data.yaml") == EXPECTED
    assert "classes.txt" in collect_messages("set/data.yaml")


# A shape of 40 x 20 pixels with its centre at (48, 32), rotated by 30 degrees.
COS, SIN = math.cos(math.radians(30)), 0.5
RECTANGLE_SIZE = (40 * COS + 20 * SIN, 40 * SIN + 20 * COS)
ELLIPSE_SIZE = (math.hypot(40 * COS, 20 * SIN), math.hypot(40 * SIN, 20 * COS))
ROTATION = {"attributes": {"rotation": 30}}
CORNER_ELEMENTS = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in [(28, 22), (68, 22), (68, 42), (28, 42)])


def make_datumaro(annotation):
    items = [{"id": "0", "image": {"path": "0.png"}, "annotations": [annotation | {"label_id": 0}]}]
    return {"categories": {"label": {"labels": [{"name": "disc"}]}}, "items": items}


def make_voc(shape):
    return f"<annotation><filename>0.png</filename><object><name>disc</name>{shape}</object></annotation>"


@pytest.mark.parametrize(
    ("name", "content", "size"),
    [
        ("a.json", make_coco({"bbox": [28, 22, 40, 20]} | ROTATION), RECTANGLE_SIZE),
        (
            "a.json",
            make_coco({"bbox": [30, 18, 36, 28], "segmentation": make_rle(30, 18, 36, 28)} | ROTATION),
            (36, 28),
        ),
        ("a.json", make_coco({"bbox": [48, 32, 9, 9, 1], "segmentation": [[30, 18, 66, 18, 66, 46]]}), (36, 28)),
        ("a.json", make_datumaro({"type": "ellipse", "points": [28, 22, 68, 42]} | ROTATION), ELLIPSE_SIZE),
        ("a.json", make_datumaro({"type": "rotated_bbox", "points": [48, 32, 40, 20, 30]}), RECTANGLE_SIZE),
        (
            "0.xml",
            make_voc(
                f"<type>bounding_box</type><polygon>{CORNER_ELEMENTS}</polygon>"
                "<attributes>rotation=30.0, occluded=False</attributes>"
            ),
            RECTANGLE_SIZE,
        ),
        ("a.csv", f"path,label,cx,cy,w,h,theta (rad)\n0.png,disc,48,32,40,20,{math.radians(30)}", RECTANGLE_SIZE),
        ("a.csv", "path,label,x0,y0,x1,y1,x2,y2,x3,y3\n0.png,disc,48,18,66,32,48,46,30,32", (36, 28)),
    ],
)
def test_rotated_shapes_give_their_bounding_boxes(name, content, size):
    (sample,) = list_with_report(save_file(f"images/{name}", content))[0]
    assert np.allclose(sample.box, (48 - size[0] / 2, 32 - size[1] / 2, *size), atol=0.01)


def test_an_angle_without_a_unit_is_reported():
    save_file("a.csv", "path,label,x,y,w,h,angle\nimages/0.png,disc,28,22,40,20,90")
    assert "data.columns.degrees='angle'" in collect_messages("a.csv")
    assert list_labelled_boxes("a.csv", columns={"degrees": "angle"}) == [("disc", 38, 12, 20, 40)]
    save_file("images/0.txt", "0 0.5 0.5 0.2 0.2 1.4")
    assert "may end in an angle" in collect_messages("images")
