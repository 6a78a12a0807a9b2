"""Tables in the encodings, layouts and number formats that spreadsheets and scripts write."""

import re
import shlex
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import toy
from dirl.data.formats.table import write_table
from dirl.data.role import TARGET
from scenes import collect_messages, list_labelled_boxes, list_with_report, save_file


@pytest.fixture(autouse=True)
def images():
    for index in range(2):
        save_file(f"photos/{index}.png", index)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["crème", "piñón"]),
        ("cp1252", ["Düse", "Größe – 5µm"]),
        ("cp1251", ["болт", "гайка"]),
        ("cp932", ["ボルト", "ナット"]),
        ("utf-16", ["écrou", "螺栓"]),
        ("utf-16-le", ["écrou", "vis"]),
    ],
)
def test_encoding_is_detected(encoding, names):
    Path("a.csv").write_text(f"path;label\r\nphotos/0.png;{names[0]}\r\nphotos/1.png;{names[1]}\r\n", encoding)
    assert list_labelled_boxes("a.csv") == sorted((name,) for name in names)
    assert ("is not UTF-8" in collect_messages("a.csv")) == encoding.startswith("cp")


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("cp1250", ["nakrętka", "śruba"]), ("gbk", ["螺栓", "螺母"]), ("utf-8", ["螺栓", "螺母"])],
)
def test_decoded_labels_match_the_classes(encoding, names):
    np.savez("source.npz", images=toy.make_shapes(2)[0], labels=names)
    Path("a.csv").write_text(f"path,label\nphotos/0.png,{names[0]}\nphotos/1.png,{names[1]}\n", encoding)
    assert toy.load_valid_domains("data.source=source.npz", "data.labelled=a.csv").labelled.labels.tolist() == [0, 1]


def test_an_ambiguous_encoding_is_reported_with_its_cause_and_remedy():
    Path("a.csv").write_text("path,label\nphotos/0.png,vis\nphotos/1.png,écrou\n", "mac_roman")
    messages = collect_messages("a.csv")
    assert all(part in messages for part in ("a.csv is not UTF-8", "encoding is ambiguous", "crou", "save it as UTF-8"))


def test_a_workbook_with_a_title_numbers_and_another_sheet():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Ask the day shift"])
    sheet = workbook.create_sheet("Labels")
    for row in (["Image"], [], [None, "File", "Class", *"xywh"], [None, "photos\\0.png", 7, 1, 2.5, 30, 40]):
        sheet.append(row)
    sheet.append([None, "photos/1.png"])
    sheet.merge_cells("C4:C5")
    workbook.save("a.xlsx")
    assert list_labelled_boxes("a.xlsx") == [("7",), ("7", 1, 2.5, 30, 40)]
    assert "and not Sheet" in collect_messages("a.xlsx")
    assert "is not a workbook" in collect_messages(save_file("b.xlsx", "path,label"))


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n0,a\n1,b",
        "label,path\na,PHOTOS/0.PNG\nb,photos/1.png",
        "a,photos/0.png\nb,photos/1.png",
        "path,label\nC:\\Users\\me\\photos\\0.png,a\nhttps://example.org/photos/1.png?key=2,b",
        "Bild;Klasse\nphotos/0.png;a\n# checked\nphotos/1.png;b",
        "path,label\nphotos/0.png,a\0\nphotos/1.png,b\nTotal,2",
        "path label\nphotos/0.png a\nphotos/1.png b",
        "class_id,image,class_name\n4,0.png,a\n5,1.png,b",
    ],
)
def test_path_and_header_variants_are_read(text):
    samples = list_with_report(save_file("a.csv", text))[0]
    assert [sample[:2] for sample in samples] == [
        (str(Path(f"photos/{index}.png").resolve()), "ab"[index]) for index in range(2)
    ]


def test_ambiguous_file_name_is_not_resolved():
    save_file("other/0.png", 5)
    assert not Path(list_with_report(save_file("a.csv", "path,label\n/data/upload/0.png,a"))[0][0].source).exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('path,label,bbox\nphotos/0.png,a,"[10, 20, 30, 40]"', ("a", 10, 20, 30, 40)),
        ("path,verdict,operator\nphotos/0.png,a,Kim", ("a",)),
        ("path,label,x,y,w,h\nphotos/0.png,a,0.5,0.5,0.25,0.25", ("a", 48, 32, 24, 16)),
    ],
)
def test_an_ambiguous_table_is_rejected_with_a_remedy_that_works(text, expected):
    (problem,) = list_with_report(save_file("a.csv", text))[1].problems
    recipe = toy.load_recipe("data.source=a.csv", *shlex.split(re.search(r"data\.columns\.\w+='.*?'", problem)[0]))
    assert list_labelled_boxes("a.csv", columns=recipe.data.columns) == [expected]


def test_box_like_columns_are_mapped_or_disabled_and_unused_columns_are_reported():
    save_file("a.csv", "path,label,pos_x,pos_y,dx,dy,angle\nphotos/0.png,a,20,30,10,20,15")
    assert "pos_x, pos_y, dx, dy" in list_with_report("a.csv")[1].problems[0]
    columns = {"cx": "pos_x", "cy": "pos_y", "w": "dx", "h": "dy"}
    assert list_labelled_boxes("a.csv", columns=columns) == [("a", 15, 20, 10, 20)]
    assert "are not used: angle" in collect_messages("a.csv", columns=columns)
    assert list_labelled_boxes("a.csv", columns={"x": "none"}) == [("a",)]


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ("1,234;2,5;3;4", (1.2, 2.5, 3, 4)),
        ("1.234;2,5;3;4", (1234, 2.5, 3, 4)),
        ("1,234;2.5;3;4", (1234, 2.5, 3, 4)),
        ("1.234,5;1 002;3;4", (1234.5, 1002, 3, 4)),
        ("１２．５;2;3;4", (12.5, 2, 3, 4)),
        ("1.234;2;3;4", None),
    ],
)
def test_numbers_are_parsed_in_any_locale(numbers, expected):
    save_file("a.csv", f"path;label;x;y;w;h\n;;px;px;px;px\nphotos/0.png;a;{numbers}")
    assert (
        list_labelled_boxes("a.csv") == [("a", *expected)]
        if expected
        else "thousands or decimals" in collect_messages("a.csv")
    )


def test_autoformatted_labels_are_matched_or_reported():
    np.savez("source.npz", images=toy.make_shapes(2)[0], labels=["007", "1.5"])
    save_file("a.csv", "path;label\nphotos/0.png;7.0\nphotos/1.png;1,5")
    assert toy.load_valid_domains("data.source=source.npz", "data.labelled=a.csv").labelled.labels.tolist() == [1, 0]
    assert "may have changed these labels" in collect_messages(
        save_file("b.csv", "path,label\nphotos/0.png,1.20E+04\nphotos/1.png,2-Jan")
    )


def test_a_split_column_and_a_table_beside_the_images():
    save_file("photos/metadata.csv", "file_name,label,split\n0.png,a,train\n1.png,b,test")
    assert list_labelled_boxes("photos") == list_labelled_boxes("photos/metadata.csv") == [("a",)]
    assert "metadata.csv" in collect_messages("photos", TARGET)


def test_array_row_keeps_its_label_when_the_target_changes(data):
    first = toy.load_valid_domains(*data)
    write_table(Path("few.csv").resolve(), first.labelled.samples)
    images, _ = toy.make_shapes(45, seed=1, real=True)
    np.savez("reversed.npz", images=images[::-1])
    overrides = "data.source=source.npz", "data.labelled=few.csv"

    def get_labelled_pixels(sample_set):
        return sorted(zip(sample_set.labels.tolist(), map(bytes, sample_set.images.read()), strict=True))

    for target in ("test.npz", "reversed.npz", "[test.npz, target.npz]"):
        assert get_labelled_pixels(
            toy.load_valid_domains(*overrides, f"data.target={target}").labelled
        ) == get_labelled_pixels(first.labelled)
    Path("test.npz").replace("target.npz")
    assert (
        "has moved or changed" in toy.load_unchecked_domains(*overrides, "data.target=target.npz").findings.problems[0]
    )
