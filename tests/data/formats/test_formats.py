"""One dataset, saved in every format, yields the same images and labels."""

import json
import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dirl
import toy
from dirl.data.formats.table import list_table, write_table
from dirl.data.samples import Box, Sample
from dirl.data.validation.report import ValidationReport

IMAGES, LABELS = toy.make_shapes(9)
EXPECTED = sorted((toy.CLASSES[label], image.tobytes()) for image, label in zip(IMAGES, LABELS, strict=True))


def load_source(entry, *overrides):
    domains = toy.load_valid_domains(f"data.source={entry}", *overrides)
    source = domains.source
    return sorted(
        zip([domains.classes[index] for index in source.labels], map(bytes, source.images.read()), strict=True)
    )


def collect_problems(*overrides):
    return "\n".join(toy.load_unchecked_domains(*overrides).findings.problems)


@pytest.fixture
def rows():
    files = toy.save_class_directories("my set", IMAGES, LABELS)
    return [(file.as_posix(), file.parent.name) for file in files]


@pytest.mark.parametrize(
    ("suffix", "options"), [(".PNG", {}), (".bmp", {}), (".Tiff", {}), (".webp", {"lossless": True})]
)
def test_class_directories_are_read_and_system_metadata_is_ignored(suffix, options):
    toy.save_class_directories("set", IMAGES, LABELS, suffix, **options)
    ignored_files = [".DS_Store", "ring/._000.png", "ring/Thumbs.db", "ring/000.json", "meta/notes.txt"]
    for name in [*ignored_files, "__MACOSX/ring/a.png", ".ipynb_checkpoints/a.png", "ring/.ipynb_checkpoints/a.png"]:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text("not an image")
    assert load_source("set") == EXPECTED


def test_directory_symlinks_are_followed_without_cycles(rows):
    Path("linked").mkdir()
    for name in toy.CLASSES:
        os.symlink(Path("my set", name).resolve(), Path("linked", name))
    os.symlink(Path("linked").resolve(), "my set/ring/back")
    assert load_source("linked") == EXPECTED


@pytest.mark.parametrize(
    ("name", "header", "row_template"),
    [
        ("a.csv", "path,label\n", "{},{}\n"),
        ("a.tsv", "label\tpath\tnote\n", "{1}\t{0}\tx\n"),
        ("a.CSV", "\ufeff Path ;LABEL;\r\n\r\n;;\r\n", "{} ; {};\r\n;;\r\n"),
        ("a.csv", "sep=;\nOur photos;;\nFile name;Class\n", '"{}";"{}"\n'),
        ("a.csv", ",path,label,width,height\n", "7,{},{},16,16\n"),
        ("a.csv", "", "{},{}\r"),
        ("a.txt", "# path label\n", "{}  {}\n\n"),
    ],
)
@pytest.mark.parametrize("separator", "/\\")
def test_table_dialects_are_read(rows, name, header, row_template, separator):
    body = "".join(row_template.format(path.replace("/", separator), label) for path, label in reversed(rows))
    Path(name).write_bytes((header + body).encode())
    assert load_source(name) == EXPECTED


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS, "classes": toy.CLASSES},
        {"images": IMAGES.transpose(0, 3, 1, 2), "labels": np.array(toy.CLASSES)[LABELS]},
        {"images": IMAGES / 255, "labels": np.array(toy.CLASSES, "S")[LABELS, None]},
        {"images": IMAGES.astype(np.int64), "labels": LABELS.astype(float), "classes": toy.CLASSES},
    ],
)
def test_array_layouts_are_read(arrays):
    np.savez("a.npz", **arrays)
    assert load_source("a.npz") == EXPECTED


def test_several_sources_in_different_formats():
    toy.save_npz("a.npz", IMAGES[:4], LABELS[:4])
    toy.save_class_directories("b", IMAGES[4:], LABELS[4:])
    assert load_source("[a.npz, b]") == EXPECTED


def test_flat_and_nested_unlabelled_directories(rows):
    toy.save_class_directories("flat", IMAGES, LABELS, classes=["."] * 3)
    toy.save_class_directories("nested", IMAGES, LABELS, classes=["monday/am", "monday/pm", "."])
    for directory in ("flat", "nested"):
        target = toy.load_valid_domains("data.source=my set", f"data.target={directory}").target
        assert sorted(map(bytes, target.images.read())) == sorted(image for _, image in EXPECTED)
        assert (target.labels == -1).all()


def test_names_match_in_any_unicode_normalisation():
    names = ["écrou", "螺栓", "a b"]
    files = toy.save_class_directories(
        "set", IMAGES, LABELS, classes=[unicodedata.normalize("NFD", name) for name in names]
    )
    text = "path,label\n" + "".join(f"{file},{file.parent.name}\n" for file in files)
    Path("a.csv").write_text(unicodedata.normalize("NFC", text), "utf-8")
    assert load_source("a.csv") == load_source("set")
    assert {label for label, _ in load_source("set")} == set(names)


def test_written_table_escapes_formulas_and_round_trips(tmp_path):
    labels = ["=1+1", "-x", "@a", "'=q", "<b>x</b>", "a\tb", 'say "a, b"', "'tis"]
    samples = [Sample(str(tmp_path / f"{row}.png"), label, Box(1, 2.125, 3, 4)) for row, label in enumerate(labels)]
    write_table(tmp_path / "a.csv", samples)
    assert ",'=1+1," in Path("a.csv").read_text("utf-8")
    assert list_table(tmp_path / "a.csv", ValidationReport()) == samples


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"name,kind\na,b\n", "no 'path' column"),
        (b"path,label\n", "lists no images"),
        (b"path,label,label\na.png,a,b\n", "two columns named 'label'"),
        (b"path,label\na.png,bolt, long\n", "line 2: the row does not fit"),
        (b'path,label\na.png,"a\nb.png,b\n', "close every quote"),
        (b"path,label\na.png,a\na.png,b\n", "'a' on line 2 and 'b' on line 3"),
        (b"path,label\n,a\n", "line 2: the path is empty"),
        (b"path,label\n3,a\n", "Row numbers work in data.labelled"),
        (b"path,label\nnowhere.png,a\n", "nowhere.png cannot be read"),
        (b"path,label,x,y\na.png,a,1,2\n", "Give all of x, y, w and h"),
        (b"path,label,x,y,w,h\na.png,a,1,2,,4\n", "not four numbers"),
        (b"path;label;x;y;w;h\na.png;a;1,234;2;3;4\n", "thousands or decimals"),
    ],
)
def test_invalid_table_is_reported(text, message):
    Path("a.csv").write_bytes(text)
    assert message in collect_problems("data.source=a.csv")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.array([{}, {}]), "labels": [0, 1]}, "pickled"),
        ({"x": IMAGES, "y": LABELS}, "holds x, y"),
        ({"images": IMAGES.reshape(9, -1), "labels": LABELS}, "N×H×W"),
        ({"images": IMAGES, "labels": np.eye(3)[LABELS]}, "one label per image"),
        ({"images": IMAGES, "labels": LABELS + 0.5}, "fractions"),
        ({"images": IMAGES, "labels": LABELS, "classes": ["a"]}, "classes has 1 names"),
        ({"images": IMAGES * np.nan, "labels": LABELS}, "NaN"),
        ({"images": IMAGES}, "9 images have no label"),
    ],
)
def test_invalid_array_is_reported(arrays, message):
    np.savez("a.npz", **arrays)
    assert message in collect_problems("data.source=a.npz")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "holds no images"),
        (["a/1.EXR"], "Convert its 1 .exr files"),
        (["train/1.png", "test/2.png"], "no label"),
        (["images/1.png"], "has the one class 'images'"),
        (["a/1.png", "b/1.png", "unlabelled.png"], "unlabelled.png"),
        (["sequence.0/step0.camera.png", "sequence.1/step0.camera.png"], "no label"),
        (["RenderProduct_A/rgb/rgb_0.png", "RenderProduct_B/rgb/rgb_0.png"], "no label"),
        (["a/1.png", "a/1_mask.png", "b/1.png"], "a/1_mask.png goes with a/1.png"),
        (["images/1.jpg", "labels/1.png"], "labels/1.png goes with images/1.jpg"),
        (["rgb/1.png", "depth/1.png"], "data.source_include"),
        (["a/rgb_1.png", "a/semantic_segmentation_1.png", "b/rgb_1.png"], "data.source_include"),
    ],
)
def test_ambiguous_directory_is_reported(files, message):
    Path("set").mkdir()
    for name in files:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[0]).save(Path("set", name), "PNG")
    assert message in collect_problems("data.source=set")


def test_include_pattern_excludes_masks_and_a_class_may_be_called_mask():
    for file in toy.save_class_directories("set", IMAGES, LABELS, "_rgb.png"):
        Image.new("L", (16, 16)).save(str(file).replace("_rgb", "_mask"))
    assert load_source("set", "data.source_include=*_RGB.png") == EXPECTED
    for name in ("mask", "no_mask", "normal", "camera"):
        toy.save_class_directories("faces", IMAGES[:1], [0], classes=[name])
    assert toy.load_valid_domains("data.source=faces").classes == ["camera", "mask", "no_mask", "normal"]


class TestScenes:
    """Three scenes with three objects each, in a table and in COCO."""

    @pytest.fixture(autouse=True)
    def scenes(self):
        self.boxes = [(row // 3, toy.CLASSES[LABELS[row]], 3 + 20 * (row % 3), 4 + row) for row in range(9)]
        frame_images = np.random.default_rng(0).integers(0, 256, (3, 40, 70, 3), np.uint8)
        for image, (frame, _, x, y) in zip(IMAGES, self.boxes, strict=True):
            frame_images[frame, y : y + 16, x : x + 16] = image
        self.frame_images = frame_images

    def save_frames(self, directory):
        Path(directory).mkdir(parents=True, exist_ok=True)
        for frame, frame_image in enumerate(self.frame_images):
            Image.fromarray(frame_image).save(f"{directory}/rgb_{frame:04}.png")

    def write_csv(self, labelled=True):
        self.save_frames("table")
        lines = [f"rgb_{frame:04}.png;{name * labelled};{x},0;{y};16;16\n" for frame, name, x, y in self.boxes]
        Path("table/boxes.csv").write_text("path;label;x;y;w;h\n" + "".join(lines))
        return "table/boxes.csv"

    def write_coco(self, width=70):
        self.save_frames("coco/images")
        images = [
            {"id": frame + 5, "file_name": f"rgb_{frame:04}.png", "width": width, "height": 40} for frame in range(3)
        ]
        boxes = [
            {"image_id": frame + 5, "category_id": len(name) + ord(name[0]), "bbox": [x, y, 16, 16]}
            for frame, name, x, y in self.boxes
        ]
        categories = [{"id": len(name) + ord(name[0]), "name": name} for name in toy.CLASSES]
        crowd = boxes[0] | {"iscrowd": 1, "bbox": [0, 0, 70, 40]}
        content = {"images": images, "annotations": [*boxes, crowd], "categories": categories}
        Path("coco/coco_annotations.json").write_text(json.dumps(content))
        return "coco"

    def test_the_margin_is_a_fraction_of_the_box(self):
        source = toy.load_valid_domains(
            f"data.source={self.write_csv()}", "data.boxes.margin=0.125", "data.image_size=20"
        ).source
        assert np.array_equal(source.images.read()[0], self.frame_images[0, 2:22, 1:21])

    def test_small_boxes_are_counted_and_skipped(self):
        with Path(self.write_csv()).open("a") as table:
            table.write("rgb_0000.png;ring;65;0;30;30\n")
        domains = toy.load_valid_domains("data.source=table/boxes.csv")
        assert len(domains.source) == 9
        assert "1 boxes have under 8 px" in domains.findings.notes[-1]
        assert "Give boxes in pixels" in collect_problems("data.source=table/boxes.csv", "data.boxes.min_size=17")

    def test_real_boxes_may_be_unlabelled_or_one_region_and_whole_photos_are_reported(self):
        source, table = f"data.source={self.write_coco()}", self.write_csv(labelled=False)
        assert len(toy.load_valid_domains(source, f"data.target={table}").target) == 9
        assert "data.target is whole images" in toy.load_valid_domains(source, "data.target=table").findings.notes[-1]
        cropped = toy.load_valid_domains(source, "data.target=table", "data.target_region=[3, 4, 16, 16]")
        assert np.array_equal(cropped.target.images.read()[0], IMAGES[0])
        assert "whole images. Unless" not in " ".join(cropped.findings.notes)
        assert "reaches outside" in collect_problems(source, "data.target=table", "data.target_region=[60, 4, 16, 16]")

    def test_boxes_drawn_on_images_of_another_size_are_rejected(self):
        assert "boxes were drawn at (140, 40)" in collect_problems(f"data.source={self.write_coco(width=140)}")

    def test_predictions_preserve_boxes(self):
        result = toy.fit(f"data.source={self.write_coco()}", "method=source_only")
        predictions = dirl.load_run(result.folder).predict(self.write_csv(labelled=False))
        assert [prediction.box for prediction in predictions] == [(x, y, 16, 16) for _, _, x, y in self.boxes]
