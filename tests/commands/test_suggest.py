import csv
import html
import json
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import dirl
import toy
from dirl.data.domains import load_domains


def fill_in_table(file, get_label):
    """Label two thirds of the rows of the table `file`, and return those (path, label) pairs."""
    rows = toy.read_rows(file)
    with open(file, "w", encoding="utf-8", newline="") as stream:
        filled = [[row["path"], get_label(row["path"]) if index % 3 else ""] for index, row in enumerate(rows)]
        csv.writer(stream).writerows([["path", "label"], *filled])
    return {(path, label) for path, label in filled if label}


def parse_printed_command(result):
    return shlex.split(result.stdout.rpartition("dirl update ")[2])


def run_printed_command(cli, result):
    """Run the command that `result` printed, into `next`, and return the (path, label) pairs that it trained on."""
    assert (
        cli("update", *parse_printed_command(result), "train.steps=2", "log.report=false", "--out=next").exit_code == 0
    )
    return {(row["path"], row["label"].removeprefix("'")) for row in toy.read_rows("next/labelled.csv")}


def test_special_characters_and_previous_labels_survive_the_round_trip(cli, run):
    files = toy.save_class_directories("new", *toy.make_shapes(9, seed=7, real=True), classes=toy.SPECIAL_NAMES)
    names = ["=2+2", "<b>y<b>", "c\td", 'e,"f"', "g\nh", "i\\j", " k", "-l", "ü"]
    for file, name in zip(files, names, strict=True):
        file.rename(file.with_stem(name))
    result = cli("suggest", run, "--target", "new", "--count", 9, "--out", "to_label.csv")
    assert {Path(row["path"]).stem for row in toy.read_rows("to_label.csv")} == set(names)
    assert {row["label"] for row in toy.read_rows("to_label.csv")} == {""}
    assert Image.open("to_label.png").width > 9 * 128
    previous_labels = {(row["path"], row["label"].removeprefix("'")) for row in toy.read_rows(run / "labelled.csv")}
    assert fill_in_table("to_label.csv", lambda path: Path(path).parent.name) | previous_labels == run_printed_command(
        cli, result
    )


def test_array_rows_index_the_target_and_exclude_labelled_images(cli, data):
    directory = toy.fit(*data).folder
    result = cli("suggest", directory, "--count", 45, "--out", "to_label.csv")
    previous_labels = {(row["path"], row["label"]) for row in toy.read_rows(directory / "labelled.csv")}
    assert not {row["path"] for row in toy.read_rows("to_label.csv")} & {path for path, _ in previous_labels}
    assert fill_in_table(
        "to_label.csv", lambda row: toy.CLASSES[int(row) % 3]
    ) | previous_labels == run_printed_command(cli, result)


def test_target_labels_are_not_read_and_near_duplicates_are_suggested_once(run):
    images, labels = toy.make_shapes(6, seed=8, real=True)
    frames = (images.repeat(5, axis=0) + np.random.default_rng(0).normal(0, 1, (30, 16, 16, 3))).clip(0, 255)
    selected_rows = []
    for name, target_labels in (("true", labels.repeat(5)), ("scrambled", np.arange(30) % 3)):
        toy.save_npz(f"{name}.npz", frames.astype(np.uint8), target_labels)
        selected_rows.append(
            [int(sample.path) for sample in dirl.suggest(dirl.load_run(run), 10, f"{name}.csv", f"{name}.npz").samples]
        )
    assert selected_rows[0] == selected_rows[1]
    assert sorted(row // 5 for row in selected_rows[0]) == list(range(6))


def test_a_moved_target_is_reported_with_its_remedy(cli, data):
    directory = toy.fit(*data).folder
    shutil.move("target.npz", "elsewhere.npz")
    assert "pass them as --target" in cli("suggest", directory, "--out", "to_label.csv").stderr


def test_the_table_has_predictions_and_skipped_rows_are_not_suggested_again(cli, run):
    result = cli("suggest", run, "--count", 12, "--out", "to_label.csv")
    rows = toy.read_rows("to_label.csv")
    predicted = {prediction.path: prediction for prediction in dirl.load_run(run).predict("to_label.csv")}
    expected = ["unknown" if predicted[row["path"]].unknown else predicted[row["path"]].label for row in rows]
    assert [row["predicted"].removeprefix("'") for row in rows] == expected
    with open("to_label.csv", "w", encoding="utf-8", newline="") as stream:
        (writer := csv.DictWriter(stream, rows[0])).writeheader()
        writer.writerows([rows[0] | {"label": "unknown"}, *rows[1:]])
    assert (rows[0]["path"], "unknown") in run_printed_command(cli, result)
    suggestions = dirl.suggest(dirl.load_run("next"), 150, "second.csv")
    assert not {sample.path for group in suggestions.groups for sample in group} & {row["path"] for row in rows}
    assert (
        "holds labels that the run trained on" in cli("suggest", "next", "--out", "to_label.csv", "--overwrite").stderr
    )


def test_empty_cells_in_a_user_written_table_are_not_treated_as_skipped(data):
    Path("mine.csv").write_text("path,label\n0,across\n" + "".join(f"{row},\n" for row in range(1, 45)))
    directory = toy.fit(*data, "data.shots=0", "data.labelled=mine.csv").folder
    assert len(dirl.suggest(dirl.load_run(directory), 6, "to_label.csv").samples) == 6


def test_labels_are_transferred_to_a_moved_directory(cli, data):
    toy.save_class_directories("photos", *toy.make_shapes(30, seed=1, real=True))
    directory = toy.fit(*data, "data.target=photos", "method=source_only").folder
    previous_labels = {
        (row["path"].replace("/photos/", "/moved/"), row["label"]) for row in toy.read_rows(directory / "labelled.csv")
    }
    shutil.move("photos", "moved")
    Path((deleted := min(previous_labels))[0]).unlink()
    result = cli("suggest", directory, "--target", "moved", "--count", 6, "--out", "to_label.csv")
    assert "1 of the run's labelled images are missing" in result.stderr
    assert fill_in_table("to_label.csv", lambda path: Path(path).parent.name) | previous_labels - {
        deleted
    } == run_printed_command(cli, result)
    assert "loss/labelled_classification" in toy.read_curves("next/tensorboard/dirl")


def test_an_in_memory_run_is_fine_tuned_in_python():
    data_overrides = {"data.source": toy.make_shapes(30), "data.target": toy.make_shapes(30, seed=1, real=True)[0]}
    directory = toy.fit(data_overrides).folder
    suggestions = dirl.suggest(dirl.load_run(directory), 6, "to_label.csv", data_overrides["data.target"])
    assert suggestions.from_python == [*data_overrides]
    call = suggestions.update_command.format_python_call()
    assert call in html.unescape(suggestions.page.read_text("utf-8"))
    filled = fill_in_table("to_label.csv", lambda row: str(int(row) % 3))
    child_directory = dirl.fit(
        dirl.load_recipe(directory / "recipe.yaml", [*suggestions.overrides, data_overrides])
    ).folder
    call = call.replace("target=...", "target=data['data.target']").replace("...", "data['data.source']")
    updated_directory = eval(call, {"dirl": dirl, "data": data_overrides}).folder
    for directory in (child_directory, updated_directory):
        assert {(row["path"], row["label"]) for row in toy.read_rows(directory / "labelled.csv")} == filled


def test_data_overrides_are_repeated_in_the_printed_command(cli, run):
    toy.save_class_directories("new", *toy.make_shapes(12, seed=7, real=True))
    result = cli("suggest", run, "--target", "new", "--out", "to_label.csv", "data.target_include=00[0-2].png")
    assert sorted(Path(row["path"]).stem for row in toy.read_rows("to_label.csv")) == ["000", "001", "002"]
    assert "data.target_include=00[0-2].png" in parse_printed_command(result)


@pytest.mark.parametrize("columns", [None, ["path", "label"]], ids=["current columns", "row indices only"])
def test_a_new_target_array_leaves_previous_labels_on_their_images(cli, data, columns):
    directory = toy.fit(*data).folder
    rows = toy.read_rows(directory / "labelled.csv")
    with open(directory / "labelled.csv", "w", newline="") as stream:
        (writer := csv.DictWriter(stream, columns or rows[0], extrasaction="ignore")).writeheader()
        writer.writerows(rows)
    images, labels = (array[1:] for array in toy.make_shapes(40, seed=9, real=True))
    np.savez("other.npz", images=images)
    result = cli("suggest", directory, "--target", "other.npz", "--count", 6, "--out", "to_label.csv")
    new_labels = fill_in_table("to_label.csv", lambda row: toy.CLASSES[labels[int(row)]])
    assert cli("update", *parse_printed_command(result), "train.steps=2", "--out=next").exit_code == 0
    trained = load_domains(dirl.load_recipe("next/recipe.yaml")).labelled
    old_images = toy.make_shapes(45, seed=1, real=True)[0]
    expected = {(old_images[int(row["path"])].tobytes(), row["label"]) for row in rows}
    expected |= {(images[int(row)].tobytes(), label) for row, label in new_labels}
    assert {(sample.row.pixels.tobytes(), sample.label) for sample in trained.samples} == expected


def test_a_video_frame_keeps_its_label(cli, data):
    images, labels = toy.make_shapes(30, seed=1, side=32, real=True)
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 5, (32, 32))
    for image in images:
        video.write(image)
    video.release()
    directory = toy.fit(*data, "data.shots=0", "data.target=clip.avi").folder
    result = cli("suggest", directory, "--count", 9, "--out", "to_label.csv")
    filled = fill_in_table("to_label.csv", lambda path: toy.CLASSES[labels[int(path.rpartition("clip.avi#")[2])]])
    assert run_printed_command(cli, result) == filled
    suggestions = dirl.suggest(dirl.load_run("next"), 30, "second.csv")
    assert not {sample.path for sample in suggestions.samples} & {path for path, _ in filled}


def test_a_table_with_custom_column_names_is_combined_with_the_suggested_one(cli, data):
    files = toy.save_class_directories("photos", *toy.make_shapes(30, seed=1, real=True))
    Path("mine.csv").write_text(f"verdict,shot,note\nacross,{files[0]},fine\n")
    columns = "data.columns={path: shot, label: verdict}"
    directory = toy.fit(*data, "data.shots=0", "data.target=photos", "data.labelled=mine.csv", columns).folder
    result = cli("suggest", directory, "--count", 6, "--out", "to_label.csv")
    filled = fill_in_table("to_label.csv", lambda path: Path(path).parent.name)
    assert run_printed_command(cli, result) == filled | {(str(files[0].resolve()), "across")}


def test_the_prediction_on_the_page_is_true_of_every_photo_in_its_group(run):
    loaded_run = dirl.load_run(run)
    html_text = (suggestions := dirl.suggest(loaded_run, 8, "to_label.csv")).page.read_text("utf-8")
    queries = json.loads(html_text.partition('type="application/json">')[2].partition("</script>")[0])["groups"]
    assert max(map(len, suggestions.groups)) > 1
    for query, group in zip(queries, suggestions.groups, strict=True):
        predictions = loaded_run.predict([sample.path for sample in group])
        labels = {"unknown" if prediction.unknown else prediction.label for prediction in predictions}
        assert labels == {[*loaded_run.classes, "unknown"][query["ranked_labels"][0]]}
