"""A detector's report, from given detections."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect

import toy_detection
from browser import MARKUP, SHORT_PHONE, needs_chromium, open_page
from dirl.data.image_store import ImageStore
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.report.detection_report import DetectionTestResult, write_detection_report
from dirl.report.detection_summary import DetectedFrame, summarise_detections

THRESHOLD = 0.5


def make_frames(count):
    """Return frames whose true boxes have random scores, and a last frame without boxes."""
    generator, frames = np.random.default_rng(0), []
    for index in range(count):
        pixels, objects = toy_detection.make_frame(generator, 2 * (index < count - 1))
        boxes = np.array([box for _, box in objects], float).reshape(-1, 4)
        labels = np.array([toy_detection.CLASSES.index(label) for label, _ in objects], int)
        frames.append(DetectedFrame(f"{index}.png", pixels, boxes, labels, generator.uniform(0.1, 1, len(objects))))
    return frames


def write_report(frames, classes, test=None):
    renders = [toy_detection.draw_part(label, 16)[..., :3].copy() for label in toy_detection.CLASSES]
    Path("recipe.yaml").write_text("task: detection")
    render_set = SampleSet([Sample("render")] * 3, ImageStore.from_arrays(renders), np.arange(3))
    return write_detection_report(Path(), classes, iter(frames), THRESHOLD, render_set, test=test)


def test_the_streamed_examples_equal_those_of_a_full_sort():
    frames = make_frames(101)
    summary = summarise_detections(iter(frames), toy_detection.CLASSES, THRESHOLD)
    assert (summary.frame_count, summary.empty_frame_count) == (101, sum(all(f.scores < THRESHOLD) for f in frames))
    indices = [int(Path(image.path).stem) for image in summary.frames]
    assert (len(indices), indices[0], indices[-1] > 90, max(np.diff(indices)) <= 16) == (12, 0, True, True)
    for label, detections in enumerate(summary.classes):
        boxes = sorted(((score, f.path) for f in frames for score in f.scores[f.labels == label]), reverse=True)
        accepted = [path for score, path in boxes if score >= THRESHOLD]
        rejected = [path for score, path in boxes if score < THRESHOLD]
        assert detections.box_count == len(accepted)
        strips = detections.strongest, detections.weakest, detections.below_threshold
        assert [[image.path for image in strip] for strip in strips] == [accepted[:4], accepted[-4:], rejected[:4]]


def test_without_a_test_set_or_frames_the_verdict_is_not_verified():
    verdict = write_report([], toy_detection.CLASSES)
    assert (verdict.headline.startswith("Not verified"), verdict.flags) == (True, [])


@needs_chromium
def test_the_page_has_frames_and_each_class_has_its_own_weakest_boxes():
    classes = [*MARKUP, "absent"]
    test = DetectionTestResult(0.5, 0.8, [0.7, 0.7, 0.1, None], 30, 0.6, {MARKUP[0]: 0.7, MARKUP[1]: 0.9})
    verdict = write_report(make_frames(30), classes, test)
    expected_flags = {
        "lost_to_baseline": [],
        "regressed": MARKUP[1:2],
        "weak": MARKUP[2:],
        "never_detected": ["absent"],
    }
    assert {flag.name: flag.classes for flag in verdict.flags} == expected_flags
    with open_page("report.html", SHORT_PHONE) as page:
        expect(page.locator("#verdict h2")).to_contain_text("Measured AP: 50.0%, and AP50: 80.0%, on 30 test frames.")
        expect(page.locator("#verdict")).to_contain_text("from 80.0% in the parent to 70.0%")
        assert page.locator("#frames img").count() == 12
        assert page.locator("#classes .name").all_text_contents() == [MARKUP[2], MARKUP[1], "absent", MARKUP[0]]
        for label, name in ((0, "disc"), (2, "square")):
            images = page.locator(f"#classes tr:has(> td:first-child[data-value='{label}']) .least-confident img")
            assert images.count() == 4
            for image in images.all():
                crop = np.array(Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2]))))
                assert np.allclose(crop[48, 48], 0.9 * np.array(toy_detection.COLOURS[name]), atol=15)
