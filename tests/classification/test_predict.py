import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import dirl
import toy
from dirl.data.formats.table import list_table
from dirl.data.validation.report import ValidationReport

FORMAT_1_RUN = Path(__file__).parents[1] / "runs/run_0_1_0"


def test_the_csv_matches_the_api_and_escapes_formulas(cli, run):
    assert cli("predict", run, "test", "--out", "p.csv", "--probabilities").exit_code == 0
    rows, loaded_run = toy.read_rows("p.csv"), dirl.load_run(run)
    expected = list(loaded_run.predict("test"))
    probability_columns = [f"p({name})" for name in loaded_run.classes]
    assert list(rows[0]) == ["path", "label", "confidence", "novelty", *probability_columns, "unknown"]
    assert [row["unknown"] for row in rows] == [
        "true" if prediction.novelty > 1 else "false" for prediction in expected
    ]
    assert {row["label"] for row in rows} == {"'=1+1", "<b>x<b>", "a\tb é"}
    # Rows with unknown=true give no label.
    labelled_rows = [sample[:2] for sample in list_table(Path("p.csv"), ValidationReport()) if sample.label]
    assert labelled_rows == [prediction[:2] for prediction in expected if not prediction.unknown]
    assert [Path(prediction.path).parent.name for prediction in expected] == [
        prediction.label for prediction in expected
    ]
    numbers = [[prediction.confidence, prediction.novelty, *prediction.probabilities] for prediction in expected]
    np.testing.assert_allclose([list(map(float, [*row.values()][2:-1])) for row in rows], numbers, rtol=1e-3)


def test_predict_accepts_a_file_an_array_and_boxes(cli, run):
    images, _ = toy.make_shapes(3, seed=2, real=True)
    np.savez("three.npz", images=images)
    (file,) = toy.save_class_directories("scene", [np.hstack(list(images))], [0])
    Path("boxes.csv").write_text("path,x,y,w,h\n" + "".join(f"{file},{1 + 16 * index},1,14,14\n" for index in range(3)))
    for name, data in {"array": "three.npz", "boxes": "boxes.csv", "file": next(Path("test").glob("=*/*"))}.items():
        cli("predict", run, data, "--out", f"{name}.out.csv")
    array, boxes, (file_row,) = (toy.read_rows(f"{name}.out.csv") for name in ("array", "boxes", "file"))
    assert [row["path"] for row in array] == ["0", "1", "2"]
    assert [(row["label"], float(row["x"])) for row in boxes] == [
        (row["label"], 1 + 16 * index) for index, row in enumerate(array)
    ]
    assert file_row["label"] == "'=1+1"


def test_unreadable_images_are_all_named_and_skipped_only_on_request(cli, run):
    for name in ("a.png", "z.jpg"):
        Path("test", name).write_text("broken")
    result = cli("predict", run, "test", "--out", "p.csv")
    assert result.exit_code == 2
    assert all(part in result.stderr for part in ("a.png", "z.jpg", "--skip-bad"))
    assert not list(Path().glob("p.csv*"))
    assert "z.jpg" in cli("predict", run, "test", "--out", "p.csv", "--skip-bad").stderr
    assert len(toy.read_rows("p.csv")) == 60


@pytest.mark.parametrize(
    "command", ["predict run masked --out p.csv", "eval run masked", "export run --out m.onnx --calibrate masked"]
)
def test_the_suggested_remedies_work_verbatim(cli, run, command):
    for file in shutil.copytree("test", Path("masked")).glob("*/*.png"):
        shutil.copy(file, file.with_name(f"rgb_{file.name}"))
        file.rename(file.with_name(f"mask_{file.name}"))
    Path("masked", toy.SPECIAL_NAMES[0], "rgb_broken.png").write_text("broken")
    arguments = command.split()
    for remedy in (r"as in (data\.\S+'),", r"pass (--\S+)\."):
        arguments += shlex.split(re.search(remedy, cli(*arguments).stderr)[1])
    assert cli(*arguments).exit_code == 0


def test_skip_bad_applies_to_prediction_only_as_an_override(run):
    assert dirl.load_run(run, overrides=iter(["data.skip_bad=true"])).skip_bad
    recipe_path = run / "recipe.yaml"
    recipe_path.write_text(recipe_path.read_text("utf-8").replace("skip_bad: false", "skip_bad: true"), "utf-8")
    loaded_run = dirl.load_run(run)
    assert (loaded_run.recipe.data.skip_bad, loaded_run.skip_bad) == (True, False)


def test_overrides_in_python_change_how_images_are_read(run):
    assert len([*dirl.load_run(run, overrides={"data.target_include": "*0.png"}).predict("test")]) == 6
    with pytest.raises(dirl.DirlError, match="image_size=8"):
        dirl.load_run(run, overrides=["data.image_size=8"])


@pytest.mark.parametrize(("command", "name"), [("predict", "a.csv"), ("suggest", "a.csv"), ("export", "a.onnx")])
def test_an_existing_output_is_not_overwritten(cli, run, command, name):
    Path(name).write_text("my labels")
    result = cli(command, run, *["test"] * (command == "predict"), "--out", name)
    assert (result.exit_code, Path(name).read_text()) == (2, "my labels")
    assert "--overwrite" in result.stderr


def test_novelty_separates_noise_from_known_classes(run):
    np.savez("noise.npz", images=np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8))
    known_novelty, noise_novelty = (
        [prediction.novelty for prediction in dirl.load_run(run).predict(data)] for data in ("test", "noise.npz")
    )
    assert roc_auc_score([0] * 60 + [1] * 40, known_novelty + noise_novelty) > 0.99
    assert np.mean(np.array(known_novelty) <= 1) > 0.8


def test_calibration_lowers_confidence_to_the_accuracy_and_keeps_the_labels(run):
    images, labels = toy.make_shapes(300, seed=5, real=True)
    noisy = np.where(np.arange(300) % 10 < 3, (labels + 1) % 3, labels)
    np.savez("noisy.npz", images=images, labels=np.array(toy.SPECIAL_NAMES)[noisy])
    uncalibrated = dirl.load_run(run)
    before, after = (
        list(loaded_run.predict("noisy.npz")) for loaded_run in (uncalibrated, uncalibrated.calibrated("noisy.npz"))
    )
    assert [prediction.label for prediction in before] == [prediction.label for prediction in after]
    assert np.mean([prediction.confidence for prediction in before]) > 0.9
    accuracy = np.mean(
        [prediction.label == toy.SPECIAL_NAMES[label] for prediction, label in zip(after, noisy, strict=True)]
    )
    assert np.mean([prediction.confidence for prediction in after]) == pytest.approx(accuracy, abs=0.07)
    with pytest.raises(dirl.DirlError, match="0 labelled images that the run did not train on"):
        uncalibrated.calibrated(run / "labelled.csv")


def test_a_run_without_a_reference_supports_every_command(cli):
    shutil.copytree(FORMAT_1_RUN, "old")
    toy.save_npz("test.npz", *toy.make_shapes(30, seed=2, real=True))
    assert "Novelty is left empty" in cli("predict", "old", "test.npz", "--out", "p.csv").stderr
    assert [(row["label"], row["novelty"]) for row in toy.read_rows("p.csv")] == [
        (name, "") for name in toy.CLASSES
    ] * 10
    assert b"\xef\xbb\xbf" not in Path("p.csv").read_bytes()
    assert "Accuracy 100.0%" in cli("eval", "old", "test.npz").stdout
    assert cli("suggest", "old", "--target", "test.npz", "--count", 3, "--out", "s.csv").exit_code == 0
    assert cli("export", "old", "--out", "m.onnx").exit_code == 0


@pytest.mark.parametrize("name", ["run.json", "recipe.yaml", "weights.safetensors", "reference.safetensors"])
def test_a_corrupt_or_newer_run_is_reported_by_file_name(cli, run, name):
    (run / name).write_bytes((run / name).read_bytes()[:3])
    result = cli("predict", run, "test", "--out", "p.csv")
    assert result.exit_code == 2
    assert name in result.stderr
    (run / "run.json").write_text(json.dumps({"format": 99}))
    assert "run.json has format 99" in cli("export", run, "--out", "m.onnx").stderr


def test_a_custom_backbone_must_be_passed_explicitly(cli, data):
    Path("own_net.py").write_text("import torch\ndef make():\n    return torch.nn.Conv2d(3, 4, 3)\n")
    directory = toy.fit(*data, backbone=torch.nn.Conv2d(3, 4, 3)).folder
    predict = "predict", directory, "test.npz", "--out", "p.csv"
    assert "--backbone package.module:factory" in cli(*predict).stderr
    assert cli(*predict, "--backbone", "own_net:make").exit_code == 0
