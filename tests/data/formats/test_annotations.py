"""Every annotation format returns the same boxes, and reports the input that it does not use."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import toy
from dirl.data.formats.shapes import coco_rle_to_box, mask_to_box, rle_to_box
from dirl.data.role import TARGET, TEST
from scenes import (
    HEIGHT,
    SCENES,
    WIDTH,
    WRITERS,
    collect_messages,
    encode_rle,
    get_class_names,
    list_labelled_boxes,
    list_with_report,
    make_mask,
    save_file,
    save_prims,
)

EXPECTED = sorted(item for scene in SCENES for item in scene)
LABELS = ["écrou", "螺栓", "no", "007", "a & <b>", "M6 x 1.0", "1e3", 'say "a"', "null"]


def replace_text(file, old, new):
    text = Path(file).read_text("utf-8")
    assert old in text
    Path(file).write_text(text.replace(old, new), "utf-8")


def load_crops(entry):
    domains = toy.load_valid_domains(f"data.source={entry}", "data.class_names={0: disc, 1: wedge}")
    return sorted(zip(domains.source.labels.tolist(), map(bytes, domains.source.images.read()), strict=True))


def test_the_same_scenes_give_the_same_crops_in_every_format():
    expected = load_crops(WRITERS["table-size"]("reference", SCENES))
    assert len(expected) == 6
    assert [name for name, write in WRITERS.items() if load_crops(write(name, SCENES)) != expected] == []


def make_random_scenes(seed):
    rng = random.Random(seed)

    def make_random_box():
        x, y = rng.choice([0, rng.randrange(WIDTH - 2)]), rng.randrange(HEIGHT - 2)
        return x, y, rng.randint(2, WIDTH - x), rng.choice([HEIGHT - y, rng.randint(2, HEIGHT - y)])

    return [
        [(rng.choice(LABELS), *make_random_box()) for _ in range(rng.randint(1, 4))] for _ in range(rng.randint(1, 3))
    ]


@pytest.mark.parametrize("name", WRITERS)
def test_random_scenes_round_trip(name):
    for seed in range(4):
        scenes = make_random_scenes(f"{name}{seed}")
        class_names = (
            {str(index): label for index, label in enumerate(get_class_names(scenes))} if name.startswith("bop") else {}
        )
        actual = list_labelled_boxes(WRITERS[name](f"set{seed}", scenes), class_names=class_names)
        assert actual == sorted(item for scene in scenes for item in scene)


@pytest.mark.parametrize("name", WRITERS)
def test_corrupt_annotation_is_reported_without_an_exception(name):
    entry, rng = WRITERS[name]("set", SCENES), random.Random(name)
    files = sorted(file for file in Path("set").rglob("*.*") if file.is_file() and file.suffix.lower() != ".png")
    for _ in range(15):
        original = (file := rng.choice(files)).read_bytes()
        offset, replacements = (
            rng.randrange(len(original)),
            [b"", b"-", b"1e999", b"nan", b"null", b'"', b"\0", b"\xff", b"[", b"\n"],
        )
        file.write_bytes(
            original[:offset] + rng.choice(replacements) + original[offset + rng.choice([0, 1, 3, len(original)]) :]
        )
        samples, report = list_with_report(entry)
        assert samples or report.problems or report.bad_images
        assert all(np.isfinite(sample.box).all() for sample in samples if sample.box)
        file.write_bytes(original)


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.booleans(), min_size=5, max_size=5), min_size=1, max_size=5))
def test_rle_box_equals_mask_box(rows):
    assert rle_to_box(encode_rle(np.array(rows)), 5) == mask_to_box(np.array(rows))


def test_compressed_pycocotools_rle_is_decoded():
    assert coco_rle_to_box({"counts": "Z<n0R1" + "0" * 57 + "fg3", "size": [64, 96]}) == (6, 10, 30, 30)


@pytest.mark.parametrize("name", ["voc-adjacent", "labelme-polygon", "yolo-darknet", "cvat-box", "coco-cvat"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_read(name, encoding):
    entry = WRITERS[name]("set", SCENES)
    for file in (file for file in entry.rglob("*.*") if file.suffix.lower() != ".png"):
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert list_labelled_boxes(entry) == EXPECTED


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "message"),
    [
        ("voc-devkit", "Annotations/0.xml", "</name>", "</name><difficult>1</difficult>", "also states difficult"),
        ("voc-devkit", "Annotations/0.xml", "<xmax>36</xmax>", "", "0.xml is not Pascal VOC ('xmax' is missing)"),
        ("voc-devkit", "Annotations/0.xml", "<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>', "entities"),
        (
            "cvat-box",
            "annotations.xml",
            '"disc"/>',
            '"disc"><attribute name="state">bent</attribute></box>',
            "states state",
        ),
        (
            "cvat-box",
            "annotations.xml",
            "</image>",
            '<points label="tip" points="1,2"/></image>',
            "3 shapes of the kind points",
        ),
        ("cvat-box", "annotations.xml", "</image>", '<tag label="night"/></image>', "the tag night"),
        (
            "coco-cvat",
            "annotations/instances_Train.json",
            '"bbox"',
            '"attributes": {"rust": true}, "bbox"',
            "states rust",
        ),
        ("coco-cvat", "annotations/instances_Train.json", '"bbox": [6', '"iscrowd": 1, "bbox": [6', "3 crowd boxes"),
        ("coco-cvat", "annotations/instances_Train.json", '"image_id": 5', '"image_id": 1', "image id 1, which is not"),
        ("labelme-polygon", "0.json", '"polygon"', '"linestrip"', "2 points, lines"),
        ("labelme-polygon", "0.json", '"label"', '"flags": {"dented": true}, "label"', "also states dented"),
        ("yolo-ultralytics", "labels/train/0.txt", "0 0.218750", "0 21", "not in fractions of the image size"),
        ("yolo-ultralytics", "labels/train/0.txt", "\n1 ", "\n2 ", "has the class 2, but only 2 are named"),
        ("yolo-ultralytics", "labels/train/0.txt", "\n", " 0.9\n", "also states confidence"),
        ("yolo-ultralytics", "data.yaml", "names", "other", "its classes are numbers"),
        ("label_studio-json", "project-2.json", '"rotation"', '"choices": ["bent"], "rotation"', "also states label"),
        ("bop-info", "train_pbr/000000/scene_gt.json", '{"obj_id": 1}, ', "", "list different objects in frame 7"),
    ],
)
def test_unused_or_invalid_annotations_are_reported(name, file, old, new, message):
    entry = WRITERS[name]("set", SCENES)
    assert message not in collect_messages(entry)
    replace_text(Path("set", file), old, new)
    assert message in collect_messages(entry)


def test_unannotated_images_and_other_files_are_reported_and_the_remedy_reads_whole_images():
    entry = WRITERS["labelme-polygon"]("set", SCENES)
    save_file("set/later.png", 9)
    save_file("set/parts.xml", "<parts/>")
    assert all(
        part in collect_messages(entry, TARGET) for part in ("later.png", "parts.xml", "data.target_format=folder")
    )
    assert [sample.box for sample in list_with_report(entry, TARGET, target_format="folder")[0]] == [None] * 4


@pytest.mark.parametrize(("name", "subdirectory"), [("voc-devkit", "JPEGImages"), ("coco-cvat", "images/Train")])
def test_annotations_in_a_parent_directory_are_reported(name, subdirectory):
    assert "To use those annotations, give" in collect_messages(WRITERS[name]("set", SCENES) / subdirectory, TARGET)


def test_yolo_names_remain_strings_and_boxes_follow_exif_rotation():
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (40, 100)).save("a.jpg", exif=exif)
    save_file("a.txt", "0 0.5 0.5 0.2 0.5\n1 0.5 0.5 0.4 0.5\n2 0.5 0.5 1 1")
    save_file("data.yaml", "names: [no, 010, 1.10]")
    assert list_labelled_boxes(".") == [("010", 30, 10, 40, 20), ("1.10", 0, 0, 100, 40), ("no", 40, 10, 20, 20)]


def test_splits_come_from_lists_and_from_the_yaml():
    WRITERS["voc-devkit"]("voc", SCENES)
    for name, stems in {"train": "0\n1", "val": "2", "trainval": "0\n1\n2"}.items():
        save_file(f"voc/ImageSets/Main/{name}.txt", stems)
    for directory, scenes in {"sim": SCENES[:2], "real": SCENES[2:]}.items():
        (WRITERS["yolo-ultralytics"](f"yolo/{directory}", scenes) / "data.yaml").unlink()
    save_file("yolo/data.yaml", "train: sim/images\nval: real/images\nnames: [disc, wedge]")
    for entry in ("voc", "yolo", "yolo/data.yaml"):
        assert (list_labelled_boxes(entry), list_labelled_boxes(entry, TEST)) == (
            sorted(SCENES[0] + SCENES[1]),
            SCENES[2],
        )


def test_labelme_groups_circles_and_flags():
    parts = [{"label": "bolt", "group_id": 0, "points": points} for points in ([[0, 0], [5, 5]], [[20, 20], [30, 25]])]
    circle = {"label": "disc", "shape_type": "circle", "points": [[50, 30], [53, 34]]}
    save_file("a/0.json", {"shapes": [*parts, circle], "imagePath": save_file("a/0.png", 0).name})
    assert list_labelled_boxes("a") == [("bolt", 0, 0, 30, 25), ("disc", 45, 25, 10, 10)]
    save_file(
        "b/0.json", {"flags": {"good": False, "bad": True}, "shapes": [], "imagePath": save_file("b/0.png", 0).name}
    )
    save_file("b/1.png", 1)
    assert (list_labelled_boxes("b"), len(list_with_report("b", TARGET)[0])) == ([("bad",)], 2)


def test_masks_with_a_label_map_give_a_box_for_each_connected_component():
    colours = (
        np.dstack([make_mask(6, 10, 30, 28) | make_mask(60, 0, 9, 9), make_mask(54, 20, 26, 30), make_mask(0, 0, 0, 0)])
        // 255
        * 128
    )
    save_file("set/SegmentationClass/0.png", colours)
    save_file("set/JPEGImages/0.jpg", 0)
    save_file("set/labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndisc:128,0,0::\nwedge:::\n")
    assert list_labelled_boxes("set") == sorted([*SCENES[0], ("disc", 60, 0, 9, 9)])


@pytest.mark.parametrize("export_type", ["json", "min", "csv"])
def test_labelstudio_choices_are_image_labels(export_type):
    images = [f"/data/local-files/?d=photos/{save_file(f'set/photos/{index}.jpg', index).name}" for index in range(2)]
    pairs = list(zip(images, ("disc", "wedge"), strict=True))
    content = {
        "json": [
            {"data": {"image": image}, "annotations": [{"result": [{"from_name": "c", "value": {"choices": [label]}}]}]}
            for image, label in pairs
        ],
        "min": [{"image": image, "choice": label, "annotation_id": 1} for image, label in pairs],
        "csv": "id,image,choice\n" + "".join(f"1,{image},{label}\n" for image, label in pairs),
    }[export_type]
    for entry in (save_file("set/export.csv" if export_type == "csv" else "set/export.json", content), "set"):
        assert [(Path(sample.source).name, sample.label) for sample in list_with_report(entry)[0]] == [
            ("0.jpg", "disc"),
            ("1.jpg", "wedge"),
        ]
        assert all(Path(sample.source).is_file() for sample in list_with_report(entry)[0])


@pytest.mark.parametrize("with_paths", [False, True])
def test_a_nested_prim_keeps_its_own_label_and_is_listed_once(with_paths):
    prims = {
        "/car": ("car", 0, 0, 60, 40, -1),
        "/car/wheel": ("car,wheel", 5, 25, 12, 12, 0),
        "/lift": ("lift", 62, 0, 30, 30, -1),
        "/lift/body": ("lift", 62, 0, 30, 30, 0),
        "/cargo": ("cargo", 70, 40, 20, 20, -1),
        "/cargo/box": ("box,cargo", 70, 40, 20, 20, 0.9),
    }
    save_file("set/rgb_0000.png", 0)
    save_prims("set", "{}_0000", list(prims.values()), list(prims) * with_paths)
    assert list_labelled_boxes("set") == [("car", 0, 0, 60, 40), ("lift", 62, 0, 30, 30), ("wheel", 5, 25, 12, 12)]
    assert "'car,wheel' as 'wheel'" in collect_messages("set")
    assert [item[0] for item in list_labelled_boxes("set", class_names={"car": None, "lift": "truck"})] == [
        "truck",
        "wheel",
    ]


def test_a_missing_image_is_not_replaced_by_a_same_named_file_from_another_split():
    WRITERS["coco-cvat"]("set", SCENES)
    save_file("set/images/Test/0.png", 7)
    Path("set/images/Train/0.png").unlink()
    assert "Train/0.png cannot be read" in " ".join(toy.load_unchecked_domains("data.source=set").findings.problems)


def test_problems_beyond_the_limit_are_counted():
    content = {"images": [{"id": 0, "file_name": "0.png"}], "annotations": [{"image_id": 1}] * 500}
    problems = list_with_report(save_file("a.json", json.dumps(content)))[1].problems
    assert len(problems) == 6
    assert "495 more problems" in problems[-1]
