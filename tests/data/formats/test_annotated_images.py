"""Formats return whole frames with all their boxes, and classification flattens those to samples."""

import json
from pathlib import Path

import numpy as np
import pytest

from dirl.data.formats import cvat
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.entry import Entry
from dirl.data.formats.listing import list_annotated_images
from dirl.data.role import SOURCE, TARGET, TEST
from dirl.data.samples import Box
from dirl.data.validation.report import ValidationReport
from dirl.recipe.data import ANNOTATION_FORMATS, DataConfig
from dirl.recipe.in_memory import InMemoryEntry
from scenes import SCENES, WRITERS, collect_messages, list_with_report, make_mask, save_file

SCENES_WITH_EMPTY_FRAME = [SCENES[0], [], SCENES[2]]
# These writers emit one table row per box, so they cannot represent an empty frame.
FRAME_WRITERS = [name for name in WRITERS if not name.startswith("table")]


def make_entry(path, role=SOURCE, **config):
    return Entry(str(Path(path).resolve()), role, DataConfig(source="x", **config), ValidationReport())


def list_images(path, role=SOURCE, **config):
    entry = make_entry(path, role, **config)
    images = list_annotated_images(entry)
    assert entry.report.problems + entry.report.bad_images == []
    return sorted(images, key=lambda image: image.source)


def get_visible_boxes(image):
    return sorted(tuple(round(value) for value in box.box) for box in image.boxes if box.occlusion < 0.5)


def test_every_annotation_format_has_an_empty_frame_test():
    assert {name.partition("-")[0] for name in FRAME_WRITERS} | {"voc_masks", "paligemma"} == set(ANNOTATION_FORMATS)


@pytest.mark.parametrize("name", FRAME_WRITERS)
def test_frames_without_boxes_are_kept(name):
    path = WRITERS[name]("set", SCENES_WITH_EMPTY_FRAME)
    images = list_images(path)
    expected = [[tuple(box) for _, *box in scene] for scene in SCENES_WITH_EMPTY_FRAME]
    assert sorted(map(get_visible_boxes, images)) == sorted(expected)
    assert all(Path(image.source).is_file() and image.label is None for image in images)
    boxed_paths = {sample.source for sample in list_with_report(path)[0] if sample.box}
    assert boxed_paths == {image.source for image in images if image.boxes}


def test_voc_masks_keep_a_frame_with_only_background():
    for index, box in enumerate([(6, 10, 30, 28), (0, 0, 0, 0)]):
        save_file(f"set/SegmentationClass/{index}.png", np.dstack([make_mask(*box)] * 3))
        save_file(f"set/JPEGImages/{index}.jpg", index)
    save_file("set/labelmap.txt", "background:0,0,0::\ndisc:255,255,255::\n")
    assert [get_visible_boxes(image) for image in list_images("set")] == [[(6, 10, 30, 28)], []]
    assert len(list_with_report("set")[0]) == 1


def test_yolo_keeps_an_image_without_a_label_file_and_only_classification_reports_it():
    path = WRITERS["yolo-yaml"]("set", SCENES)
    Path("set/labels/train/1.txt").unlink()
    entry = make_entry(path)
    assert [len(image.boxes) for image in list_annotated_images(entry)] == [2, 0, 2]
    assert entry.report.notes == []
    assert "1 images with no box are left out" in collect_messages(path)


def test_cvat_tracks_keep_every_frame_of_the_video():
    job = "<start_frame>2</start_frame><stop_frame>6</stop_frame><frame_filter>step=2</frame_filter>"
    track = '<track label="disc"><box frame="4" xtl="1" ytl="2" xbr="9" ybr="9"/></track>'
    save_file("set/annotations.xml", f"<annotations><meta><job>{job}</job></meta>{track}</annotations>")
    save_file("set/clip.mp4", "a format does not decode its images")
    assert sorted((image.frame, len(image.boxes)) for image in cvat.list_images(make_entry("set"))) == [
        (2, 0),
        (4, 1),
        (6, 0),
    ]


def test_occluded_boxes_are_filtered_only_for_classification():
    path = WRITERS["replicator-plain"]("set", SCENES[:1])
    (image,) = list_images(path)
    assert [box.occlusion for box in image.boxes] == pytest.approx([0, 0, 0.97])
    assert len(list_with_report(path)[0]) == 2
    assert "1 boxes whose occlusion exceeds data.boxes.max_occlusion" in collect_messages(path)
    assert len(list_with_report(path, boxes={"max_occlusion": 0.99})[0]) == 3


def test_bop_states_occlusion_and_classification_filters_by_it():
    path = WRITERS["bop-info"]("set", SCENES[:1])
    (image,) = list_images(path, boxes={"max_occlusion": 0.05})
    assert [box.occlusion for box in image.boxes] == pytest.approx([0.1, 0.1])
    assert list_with_report(path, boxes={"max_occlusion": 0.05})[0] == []


def test_crowd_boxes_are_filtered_only_for_classification_and_samples_keep_the_input_order():
    path = WRITERS["coco-file"]("set", SCENES[:2])
    content = json.loads(path.read_text("utf-8"))
    content["annotations"] = [content["annotations"][index] for index in (2, 0, 3, 1)]
    content["annotations"][3]["iscrowd"] = 1
    content["annotations"].append(content["annotations"][3] | {"bbox": [1, 2]})  # a malformed crowd box
    save_file(path, content)
    assert [[box.is_crowd for box in image.boxes] for image in list_images(path)] == [[False, True], [False, False]]
    samples = list_with_report(path)[0]
    assert [(Path(sample.source).stem, sample.label) for sample in samples] == [
        ("1", "disc"),
        ("0", "disc"),
        ("1", "wedge"),
    ]
    assert "2 crowd boxes" in collect_messages(path)


def test_table_rows_are_grouped_by_image_and_samples_keep_the_row_order():
    for index in range(2):
        save_file(f"{index}.png", index)
    path = save_file("a.csv", "path,label,x,y,w,h\n0.png,a,1,1,9,9\n1.png,b,,,,\n0.png,c,2,2,9,9")
    images = list_images(path)
    assert [(image.label, [box.label for box in image.boxes]) for image in images] == [(None, ["a", "c"]), ("b", [])]
    assert [sample.label for sample in list_with_report(path)[0]] == ["a", "b", "c"]


def test_a_split_of_only_empty_frames_does_not_affect_classification():
    path = WRITERS["voc-devkit"]("set", SCENES_WITH_EMPTY_FRAME)
    save_file("set/ImageSets/Main/train.txt", "0\n2")
    save_file("set/ImageSets/Main/test.txt", "1")
    assert [Path(image.source).stem for image in list_images(path)] == ["0", "2"]
    assert [Path(image.source).stem for image in list_images(path, TEST._replace(requires_labels=False))] == ["1"]
    assert "is split" not in collect_messages(path)


def test_class_names_drop_boxes_but_not_their_frames():
    path = WRITERS["labelme-polygon"]("set", [SCENES[0], SCENES[1][:1]])
    images = list_images(path, class_names={"disc": None, "wedge": "ramp"})
    assert [[box.label for box in image.boxes] for image in images] == [["ramp"], []]


def test_directories_and_arrays_have_image_level_labels():
    for index, name in enumerate("abc"):
        save_file(f"set/{name}/0.png", index)
    assert [image.label for image in list_images("set", class_names={"a": None, "b": "z"})] == ["z", "c"]
    pixels = np.zeros((2, 8, 8, 3), np.uint8)
    np.savez("a.npz", images=pixels, labels=["a", "b"])
    in_memory = Entry(
        InMemoryEntry.from_data("images", (pixels, ["a", "b"])), TARGET, DataConfig(source="x"), ValidationReport()
    )
    for images in (list_images("a.npz"), list_annotated_images(in_memory)):
        assert [(image.frame, image.label, image.boxes) for image in images] == [(0, "a", []), (1, "b", [])]


def test_records_are_merged_unless_their_frame_sizes_differ():
    annotation = Annotation("disc", Box(1, 2, 3, 4))
    records = [AnnotatedImage("a.png", (annotation,), frame_size=size) for size in [(8, 8), (16, 16), (8, 8)]]
    images = merge_by_image([AnnotatedImage("a.png"), *records])
    assert [(image.frame_size, [box.order for box in image.boxes]) for image in images] == [
        ((8, 8), [0, 2]),
        ((16, 16), [1]),
    ]
