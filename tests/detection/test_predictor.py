"""`predict` and `eval` with a detector. Its weights are random, so its own boxes serve as the ground truth."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import dirl
import toy
import toy_detection
from dirl.data.image_store import compute_pixel_digest
from dirl.runs.lineage import Lineage, TrainingImages


@pytest.fixture(scope="module")
def _detector_directory(tmp_path_factory):
    return toy_detection.save_untrained_run(tmp_path_factory.mktemp("detector")).parent


@pytest.fixture
def detector(_detector_directory):
    """The working directory has `run`, `frames` and `frames.json`."""
    shutil.copytree(_detector_directory, ".", dirs_exist_ok=True)
    return dirl.load_run("run")


def read_frame(index=0):
    return np.asarray(Image.open(f"frames/{index:03}.png"))


def get_boxes(predictions):
    return np.array([prediction.box for prediction in predictions])


def read_json(file):
    return json.loads(Path(file).read_text("utf-8"))


def test_csv_and_coco_have_the_boxes_of_the_api(cli, detector):
    predictions = [*detector.predict("frames")]
    assert len(predictions) > 8
    assert cli("predict", "run", "frames", "--out", "p.csv", "--probabilities").exit_code == 0
    rows, probability_columns = toy.read_rows("p.csv"), [f"p({name})" for name in detector.classes]
    assert [*rows[0]] == ["path", "label", "confidence", "novelty", *"xywh", *probability_columns, "unknown"]
    assert [(row["path"], row["label"], row["unknown"]) for row in rows] == [(*p[:2], "false") for p in predictions]
    np.testing.assert_allclose([[float(row[name]) for name in "xywh"] for row in rows], get_boxes(predictions))

    assert cli("predict", "run", "frames", "--out", "results/p.json").exit_code == 0
    coco = COCO("results/p.json")
    assert coco.imgs[1] == {"id": 1, "file_name": "../frames/000.png", "width": 96, "height": 72}
    for annotation, prediction in zip(coco.anns.values(), predictions, strict=True):
        assert Path("results", coco.imgs[annotation["image_id"]]["file_name"]).samefile(prediction.path)
        assert (coco.cats[annotation["category_id"]]["name"], *annotation["bbox"]) == (
            prediction.label,
            *prediction.box,
        )
        assert annotation["score"] == pytest.approx(prediction.confidence, abs=1e-6)


def test_the_threshold_selects_boxes_and_empty_frames_are_kept(cli, detector):
    scores = [prediction.confidence for prediction in dirl.load_run("run", threshold=0).predict("frames")]
    threshold = float(np.median(scores))
    kept = [prediction.confidence for prediction in dirl.load_run("run", threshold=threshold).predict("frames")]
    assert kept == [score for score in scores if score >= threshold]
    for name in ("p.json", "p.csv"):
        cli("predict", "run", "frames", "--out", name, "--threshold", 1)
    assert (len(read_json("p.json")["images"]), read_json("p.json")["annotations"]) == (8, [])
    assert Path("p.csv").read_text().split() == ["path,label,confidence,novelty,x,y,w,h,unknown"]
    assert [*detector.predict([])] == []


def test_files_arrays_and_video_give_the_same_boxes(cli, detector):
    frames = np.stack([read_frame(index) for index in range(8)])
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"FFV1"), 10, (96, 72))
    for frame in frames:
        video.write(frame[..., ::-1].copy())
    video.release()
    expected = get_boxes(detector.predict("frames"))
    for data in (frames, [*map(Image.fromarray, frames)], "clip.avi", "frames.json"):
        np.testing.assert_array_equal(get_boxes(detector.predict(data)), expected)
    cli("predict", "run", "clip.avi", "data.max_frames=2", "--out", "p.csv", "--overlay", "drawn")
    assert toy.read_rows("p.csv")[-1]["path"].endswith("clip.avi#7")
    assert sorted(file.name for file in Path("drawn").iterdir()) == [f"clip_{index:06}.jpg" for index in range(8)]


def test_boxes_are_in_the_pixels_of_the_whole_frame(detector):
    expected = get_boxes(detector.predict(read_frame()))
    Image.fromarray(np.pad(read_frame(), ((10, 5), (30, 7), (0, 0)))).save("padded.png")
    cropping_run = dirl.load_run("run", overrides={"data.target_region": [30, 10, 96, 72]})
    cropping_run.write_predictions("padded.png", "p.json", overlay="drawn")
    coco = read_json("p.json")
    np.testing.assert_allclose(
        [annotation["bbox"] for annotation in coco["annotations"]], np.add(expected, (30, 10, 0, 0))
    )
    assert (coco["images"][0]["width"], coco["images"][0]["height"]) == Image.open("drawn/padded.jpg").size == (133, 87)

    # These dimensions would be rounded if the file were decoded at a reduced size.
    Image.fromarray(read_frame()).resize((1923, 1441)).save("large.jpg", quality=98)
    (result,) = detector.predict_frames("large.jpg")
    assert result.size == (1923, 1441)
    assert 200 < get_boxes(result.predictions).reshape(-1, 2, 2).sum(axis=1).max() <= 1923.02


def test_overlays_show_the_boxes_and_are_never_read_as_frames(cli, detector):
    Path("frames/other").mkdir()
    Image.fromarray(read_frame()).resize((640, 640)).save("frames/other/000.png")
    arguments = "predict", "run", "frames", "--out", "p.csv", "--overlay", "frames/drawn"
    assert cli(*arguments).exit_code == 0
    assert Image.open("frames/drawn/000.jpg").size == (96, 72)
    overlay, frame = (np.asarray(Image.open(f"frames/{name}"), int) for name in ("drawn/000-2.jpg", "other/000.png"))
    is_changed = np.abs(overlay - frame).max(axis=2) > 40
    x, y, w, h = np.round(next(detector.predict("frames/other")).box).astype(int)
    assert is_changed[y + h - 1, x : x + w].mean() > 0.7 > 10 * is_changed.mean()

    rows = toy.read_rows("p.csv")
    Path("p.csv").unlink()
    assert "has overlays" in cli(*arguments).stderr
    assert cli(*arguments, "--overwrite").exit_code == 0
    assert toy.read_rows("p.csv") == rows


def test_predictions_among_the_frames_are_not_read_as_their_annotations(detector):
    detector.write_predictions("frames", "frames/p.json")
    shutil.copy("frames/000.png", "frames/new.png")
    assert len([*detector.predict_frames("frames")]) == 9
    assert dirl.evaluate(detector, "frames").scored is None
    assert dirl.evaluate(detector, "frames/p.json").scored.test.ap == 1


def test_overlays_never_replace_a_photo(cli, detector):
    Image.fromarray(read_frame()).save("frames/photo.jpg")
    result = cli("predict", "run", "frames", "--out", "p.csv", "--overlay", "frames", "--overwrite")
    assert (result.exit_code, "photo.jpg is not an overlay" in result.stderr) == (2, True)


def test_an_unreadable_frame_is_named_and_skipped_only_on_request(cli, detector):
    Path("frames/003.png").write_text("broken")
    arguments = "predict", "run", "frames", "--out", "p.json", "--overlay", "drawn"
    result = cli(*arguments)
    assert (result.exit_code, "003.png" in result.stderr, Path("p.json").exists()) == (2, True, False)
    assert cli(*arguments, "--skip-bad").exit_code == 0
    assert len(read_json("p.json")["images"]) == len([*Path("drawn").iterdir()]) == 7


def save_perturbed_truth():
    """Write the detections to all.json, and most of them, shifted, to truth.json. Frame 1 becomes empty."""
    dirl.load_run("run", threshold=0).write_predictions("frames", "all.json")
    coco, generator = read_json("all.json"), np.random.default_rng(0)
    coco["annotations"] = [item for item in coco["annotations"] if item["image_id"] > 1 and generator.random() < 0.7]
    for annotation in coco["annotations"]:
        annotation["bbox"][0] += generator.uniform(0, 0.3) * annotation["bbox"][2]
        annotation["iscrowd"] = int(generator.random() < 0.2)
        del annotation["score"]
    Path("truth.json").write_text(json.dumps(coco))


def test_eval_equals_pycocotools_on_the_predicted_file(cli, detector):
    save_perturbed_truth()
    truth = COCO("truth.json")
    evaluator = COCOeval(truth, truth.loadRes(read_json("all.json")["annotations"]), "bbox")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    ap, ap50 = evaluator.stats[:2]
    assert 0 < ap < ap50 < 1
    assert f"AP {ap:.1%} and AP50 {ap50:.1%} on 8 frames" in cli("eval", "run", "truth.json").stdout
    test = read_json("run/eval/truth/metrics.json")["test"]
    assert (test["ap"], test["ap50"]) == pytest.approx((ap, ap50))
    assert [row["label"] for row in toy.read_rows("run/eval/truth/classes.csv")] == detector.classes
    recalls = [float(row["recall"]) for row in toy.read_rows("run/eval/truth/thresholds.csv")]
    assert recalls == sorted(recalls, reverse=True)


def test_eval_counts_the_boxes_in_unannotated_frames_and_names_a_wrong_label(cli, detector):
    assert "AP is not measured" in cli("eval", "run", "frames").stdout
    assert sum(read_json("run/eval/frames/metrics.json")["predicted"].values()) == len([*detector.predict("frames")])
    Path("frames.json").write_text(Path("frames.json").read_text().replace("ring", "rung"))
    assert "has the label 'rung', which the run lacks" in cli("eval", "run", "frames.json").stderr
    assert cli("eval", "run", "frames.json", "data.class_names.rung=unknown").exit_code == 0


def test_eval_omits_the_frames_whose_boxes_were_trained_on(detector):
    frames = detector.read_frames(detector.list_frames("frames"))
    digests = np.array([compute_pixel_digest(frame.pixels) for frame in frames], np.uint64)
    config = detector.recipe.data.model_copy(update={"image_size": detector.model.frame_size, "fit": "pad"})
    images = TrainingImages.from_digests(config, detector.preprocessing, labelled=digests[:3], target=digests[:5])
    Path("run/lineage.json").write_text(Lineage(runs=[images]).model_dump_json())
    scored = dirl.evaluate(detector, "frames.json").scored
    assert (scored.test.count, scored.in_target_count) == (5, 2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict run frames --out p.csv --max-novelty 2", "Use --threshold"),
        ("predict run frames --out p.csv --threshold 50", "expected a score from 0 to 1"),
        ("predict run frames --out p.json --probabilities", "COCO has no field"),
        ("eval run frames.json --calibrate frames.json", "is a detector"),
        ("shift renders frames --run run", "is a detector"),
        ("adapt run frames --out new", "is a detector"),
    ],
)
def test_what_does_not_apply_to_a_detector_is_refused(cli, detector, command, message):
    result = cli(*command.split())
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_detector_takes_no_boxes(detector):
    with pytest.raises(dirl.DirlError, match="finds its own boxes"):
        detector.predict(read_frame(), boxes=[(0, 0, 9, 9)])
