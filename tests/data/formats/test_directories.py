"""Labels and splits from directory and file names, and the reports on unused files."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import toy
from dirl.data.formats.names import list_files
from dirl.data.role import TARGET, TEST, Role
from scenes import collect_messages, list_labelled_boxes, list_with_report, save_file


def make_image_directory(*files):
    for index, file in enumerate(files):
        save_file(f"set/{file}", index)
    return "set"


def collect_problems(*overrides):
    return "\n".join(toy.load_unchecked_domains(*overrides).findings.problems)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/{}", "val/{}"),
        ("training_set/{}", "test_set/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("data/Train/{}", "data/Test/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_each_role_reads_its_own_split(train, test):
    make_image_directory(
        *(
            f"{template.format(name)}/{index}.png"
            for index, template in enumerate((train, test))
            for name in ("bus", "car")
        )
    )
    for role, stem in (
        (Role("s", split="train", requires_labels=True, in_recipe=True), "0"),
        (TARGET, "0"),
        (TEST, "1"),
    ):
        assert [(sample.label, Path(sample.source).stem) for sample in list_with_report("set", role)[0]] == [
            ("bus", stem),
            ("car", stem),
        ]
        assert "Left out: 2 in" in collect_messages("set", role)
    assert list_labelled_boxes("set", Role("DATA")) == [("bus",), ("bus",), ("car",), ("car",)]


def test_a_class_may_be_called_train():
    assert list_labelled_boxes(make_image_directory("train/0.png", "test_tube/0.png", "car/0.png")) == [
        ("car",),
        ("test_tube",),
        ("train",),
    ]


@pytest.mark.parametrize("names", [["bolt", "hex nut"], ["m10", "m6", "m8"], ["speed_30", "speed_50", "stop"]])
def test_file_names_are_classes_in_a_flat_source(names):
    assert list_labelled_boxes(make_image_directory(*(f"{name}.png" for name in names))) == [(name,) for name in names]
    assert {sample.label for sample in list_with_report("set", TARGET)[0]} == {None}


@pytest.mark.parametrize("names", [["IMG_0412", "IMG_0977"], ["0", "1", "2"], ["bolt_1", "bolt_2", "nut_1"]])
def test_serial_numbers_are_classes_only_on_request(names):
    make_image_directory(*(f"{name}.png" for name in names))
    remedy = re.search(r"set (data.source_format=\w+)", collect_problems("data.source=set"))[1]
    assert toy.load_valid_domains("data.source=set", remedy).classes == names


def test_camera_directories_are_not_classes():
    assert "no label" in collect_problems(f"data.source={make_image_directory('cam0/0.png', 'cam1/0.png')}")


@pytest.mark.parametrize(
    "files",
    [("a/1.png", "a/1_mask.png"), ("rgb/1.png", "depth/1.png"), ("1_color.png", "1_depth.png"), ("1.jpg", "1_seg.png")],
)
def test_suggested_pattern_selects_the_images_and_excluded_files_are_reported(files):
    pattern = re.search(r"as in data.target_include='(.*?)'", collect_messages(make_image_directory(*files), TARGET))[1]
    assert [sample.source for sample in list_with_report("set", TARGET, target_include=pattern)[0]] == [
        str(Path("set", files[0]).resolve())
    ]
    assert f"leaves out 1 images of {Path('set').resolve()}: {files[1]}" in collect_messages(
        "set", TARGET, target_include=pattern
    )


def test_hidden_names_and_unread_files_are_reported_but_system_metadata_is_not():
    make_image_directory("a/0.png", "b/0.png", ".22/0.png", "b/._0.png")
    for name in ("README.md", "a/1.exr", "a/0.json", ".DS_Store"):
        save_file(f"set/{name}", "{}")
    messages = collect_messages("set")
    assert [name in messages for name in (".22", "1.exr", "0.json", "README", "._0", "DS_")] == [True] * 3 + [False] * 3


def test_cyclic_symlinks_terminate_and_images_keep_their_real_paths():
    files = [f"{index:02}/0.png" for index in range(14)]
    make_image_directory(*files)
    save_file("outside.png", 0)
    for index in range(14):
        for name, target in {
            "up": "../..",
            "self": "self",
            **{f"to{other}": f"../{other:02}" for other in range(14)},
        }.items():
            os.symlink(target, f"set/{index:02}/{name}")
    assert [file for file in list_files(Path("set")) if not file.endswith("self")] == files


def test_blank_images_are_dropped_unless_they_form_a_class():
    images, labels = toy.make_shapes(9)
    images[0] = 0
    toy.save_npz("a.npz", images, labels)
    domains = toy.load_valid_domains("data.source=a.npz")
    assert len(domains.source) == 8
    assert "blank: row 0" in domains.findings.notes[0]
    images[::3] = 0
    assert (
        len(toy.load_valid_domains(f"data.source={toy.save_npz('empty_is_a_class.npz', images, labels)}").source) == 9
    )
    toy.save_npz("b.npz", 0 * images, labels)
    assert "across, down, ring are blank" in collect_problems("data.source=b.npz")
    assert "all its images are blank" in collect_problems("data.source=a.npz", "data.target=b.npz")


def test_duplicate_images_with_different_labels_are_reported(data):
    images, labels = toy.make_shapes(60)
    toy.save_npz("one.npz", images[[*range(60), 0]], [*labels, 1])
    assert "row 0 is 'across' and row 60 is 'down'" in toy.load_valid_domains("data.source=one.npz").findings.notes[0]
    toy.save_npz("copied.npz", images[np.arange(60) // 3], labels)
    assert "contradict" in collect_problems("data.source=copied.npz")
    for name, label in {"a": "ring", "b": "ring", "c": "down"}.items():
        save_file(f"{name}.csv", f"path,label\n3,{label}")
    assert len(toy.load_valid_domains(*data, "data.shots=0", "data.labelled=[a.csv, b.csv]").labelled) == 1
    assert "contradict" in collect_problems(*data, "data.shots=0", "data.labelled=[a.csv, c.csv]")


def test_unknown_target_class_is_a_note_but_unknown_test_class_is_an_error(data):
    toy.save_class_directories(
        "photos", toy.make_shapes(8, seed=4)[0], np.arange(8) % 4, classes=[*toy.CLASSES, "rings"]
    )
    domains = toy.load_valid_domains(*data, "data.target=photos", "data.shots=1")
    assert (len(domains.target), len(domains.labelled)) == (8, 3)
    assert "that data.source lacks: rings. For 'rings': Did you mean 'ring'?" in domains.findings.notes[0]
    remedy = re.search(r"or set (\S+)\.", collect_problems(*data, "data.test=photos"))[1]
    assert toy.load_valid_domains(*data, "data.test=photos", remedy).test.labels.tolist().count(-2) == 2


def test_names_in_a_recipe_remain_strings():
    save_file(
        "r.yaml", "data: {source: 1.10, class_prior: {no: 1, 007: 2, 1.50: 3}, class_names: {on: off, 1: 010, x: null}}"
    )
    data = toy.dirl.load_recipe("r.yaml", ["data.columns.label=yes"]).data
    assert (Path(data.source[0]).name, list(data.class_prior)) == ("1.10", ["no", "007", "1.50"])
    assert (data.class_names, data.columns) == ({"on": "off", "1": "010", "x": None}, {"label": "yes"})


def test_an_error_lists_a_few_files_and_counts_the_rest():
    for index in range(50):
        save_file(f"set/{'ab'[index % 2]}/{index}.png", "broken")
    messages = collect_problems("data.source=set")
    assert (messages.count(".png"), "and 40 more" in messages) == (10, True)
