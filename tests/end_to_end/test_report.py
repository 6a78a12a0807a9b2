"""report.html in a real browser."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import dirl
import toy
from browser import MARKUP, PHONE, SHORT_PHONE, needs_chromium, open_page
from dirl.autoconfig.augmentation_search import OPERATIONS
from dirl.metrics.domain_gap import THRESHOLDS
from dirl.metrics.parent_comparison import compare_predictions
from dirl.report.run_report import write_report
from dirl.runs.directory import RunDirectory

pytestmark = needs_chromium
REPORT_OVERRIDES = "log={report: true, snapshots: 1}"
DISPLAYED_NAMES = ["<b>x<b>", "=1+1", "a\\tb é"]


def test_the_report_starts_with_measured_accuracy_and_shows_thumbnails_on_hover(run):
    metrics = json.loads((run / "metrics.json").read_text())
    with open_page(run / "report.html") as page:
        sections = [element.get_attribute("id") for element in page.locator("section").all()]
        assert sections == ["verdict", "embedding", "classes", "curves", "confused", "novel", "recipe"]
        expect(page.locator("#verdict h2")).to_contain_text(f"Measured accuracy: {metrics['test']['accuracy']:.1%}")
        baseline = metrics["baselines"]["source_only"]["test"]["accuracy"]
        expect(page.locator("#verdict")).to_contain_text(f"Against simulation only ({baseline:.1%})")
        titles = ["Before adaptation: trained on simulation only", "After: DIRL"]
        expect(page.locator("#panels figcaption")).to_have_text(titles)
        assert page.locator("#curves polyline").count() > 10
        assert all("Expected:" in text for text in page.locator("#curves figcaption").all_inner_texts())

        def get_colours():
            return set(page.locator("circle").evaluate_all("dots => dots.map(dot => getComputedStyle(dot).color)"))

        assert (page.locator("circle").count(), len(get_colours())) == (2 * (150 + 60), 2)
        page.get_by_label("class", exact=True).check()
        assert len(get_colours()) == 3
        page.locator("#legend button", has_text="<b>x<b>").click()
        assert page.locator("circle:not(.faded)").count() == 2 * (50 + 20)

        page.locator("circle.real:not(.faded)").last.hover(force=True)
        path = page.locator("#details").inner_text().splitlines()[-1]
        thumbnail = Image.open(io.BytesIO(page.locator("#thumbnail").screenshot())).convert("L").resize((16, 16))
        assert np.corrcoef(np.ravel(thumbnail), np.ravel(Image.open(path).convert("L")))[0, 1] > 0.9


def test_each_panel_shows_its_own_models_prediction_on_keyboard_focus(run):
    directory = RunDirectory(run)
    for method, label in (("source_only", 0), ("dirl", 1)):
        (history := directory.read_history(method)).embeddings["last"].predictions[:] = label
        directory.write_history(method, history)
    write_report(directory)
    with open_page(run / "report.html") as page:
        for panel, name in zip(page.locator("#panels svg").all(), DISPLAYED_NAMES[:2], strict=True):
            panel.press("ArrowRight")
            expect(page.locator("#details")).to_contain_text(f"predicted: {name}")


def test_a_class_row_contains_its_own_photos_and_the_table_sorts(run):
    with open_page(run / "report.html") as page:
        for name in DISPLAYED_NAMES:
            row = page.locator("#classes tr", has=page.locator(".name", has_text=name))
            for selector, domain, count in ((".render figure", "source", 1), (".most-confident figure", "target", 4)):
                paths = [Path(element.get_attribute("title")) for element in row.locator(selector).all()]
                assert [path.parts[-3:-1] for path in paths] == [(domain, name)] * count
            assert row.locator(".least-confident img").count() == 4
        page.get_by_role("button", name="Class").press("Enter")
        expect(page.locator("#classes .name")).to_have_text([*DISPLAYED_NAMES, "unknown"])
        for _ in range(2):
            page.get_by_role("button", name="Real photos").press("Enter")
        counts = [*map(int, page.locator("[data-title='Real photos']").all_text_contents())]
        assert counts == sorted(counts, reverse=True)
        assert sum(counts) == 150
        page.get_by_label("Find a class").fill("1+")
        expect(page.locator("#classes .name:visible")).to_have_text(["=1+1"])


def test_low_recall_classes_are_first_with_all_their_errors_and_unknown_test_images_have_a_row(data):
    images, labels = toy.make_shapes(60, seed=2, real=True)
    names = np.array(["across", "down", "across"])[labels].astype("U9")
    names[:6] = "unknown"
    np.savez("test.npz", images=images, labels=names)
    directory = toy.fit(*data, "train={steps: 120, lr: 0.02}", REPORT_OVERRIDES).folder
    predicted = [None if item.unknown else item.label for item in dirl.load_run(directory).predict("test.npz")]
    with open_page(directory / "report.html") as page:
        first = page.locator("#classes tbody tr").first
        expect(first.locator("td").first).to_have_text("acrossweakoften predicted as ring")
        expect(first.locator(".errors figcaption")).to_have_text(["as ring"] * 4)
        first.locator("summary").click()
        paths = first.locator(":is(.errors, .more-errors) figure:visible").evaluate_all(
            "all => all.map(one => one.title)"
        )
        assert sorted(map(int, paths)) == [
            row for row in range(60) if names[row] == "across" and predicted[row] != "across"
        ]
        expect(page.locator("#unknown [data-title='Test images']")).to_have_text("6")
        expect(page.locator("#verdict")).to_contain_text("including the 6 unknown samples")


def test_on_a_phone_long_names_are_escaped_and_the_tooltip_persists_after_a_tap(data):
    names = np.array([*MARKUP, *(f"part {number:02}" for number in range(67))])
    np.savez("source.npz", images=toy.make_shapes(70)[0], labels=names)
    # Explicit values skip the augmentation search, which is slow with 70 similar classes.
    augment = json.dumps(toy.load_recipe(*data).augment.model_dump(mode="json", include=set(OPERATIONS)))
    overrides = "data={shots: 0, test: null}", f"augment={augment}", "model.normalise=channel", REPORT_OVERRIDES
    directory = toy.fit(*data, *overrides).folder
    with open_page(directory / "report.html", PHONE) as page:
        page.get_by_label("class", exact=True).tap()
        assert sorted(page.locator("#legend button").all_text_contents()) == sorted(names)
        assert sorted(page.locator("#classes .name").all_text_contents()) == sorted([*names, "unknown"])
        (marker := page.locator("circle.real").last).scroll_into_view_if_needed()
        marker.tap(force=True)
        page.wait_for_timeout(200)
        expect(page.locator("#tooltip")).to_be_in_viewport(ratio=1)
        page.locator("#embedding h2").tap(force=True)
        expect(page.locator("#tooltip")).to_be_hidden()


def test_a_run_without_real_images_to_train_on_still_reports_its_test_result(data):
    directory = toy.fit(*data, "data={target: null, shots: 0}", "method=source_only", REPORT_OVERRIDES).folder
    with open_page(directory / "report.html", PHONE) as page:
        expect(page.locator("#verdict h2")).to_contain_text("on 30 test images")
        assert page.locator("#classes .render img").count() == 3


def test_only_a_frequent_error_is_called_often_and_a_mostly_rejected_class_is_flagged(run):
    directory = RunDirectory(run)
    (summary := directory.read_summary()).test = [(0, 0, 10), (0, 1, 10), (1, 1, 19), (1, 2, 1), (2, 2, 97), (2, 0, 3)]
    for class_summary, rejected_count in zip(summary.classes, (0, 11, 2), strict=True):
        class_summary.rejected_count = rejected_count
    directory.write_summary(summary)
    write_report(directory)
    with open_page(run / "report.html") as page:
        expect(page.locator("#classes small", has_text="often")).to_have_text(["often predicted as =1+1"])
        expect(page.locator("#classes td:has(.mark)")).to_have_text(
            ["<b>x<b>weakoften predicted as =1+1", "=1+1rejected"]
        )


def test_classification_losses_fill_their_chart_beside_much_larger_losses(run):
    directory = RunDirectory(run)
    history, steps = directory.read_history("dirl"), range(1, 11)
    history.curves = {
        "loss/source_classification": [(step, 0.5 / step) for step in steps],
        "loss/conditional_discriminator": [(step, 40.0) for step in steps],
        "loss/triplet_metric": [(step, 90 / step) for step in steps],
    }
    directory.write_history("dirl", history)
    write_report(directory)
    with open_page(run / "report.html") as page:
        chart = page.locator("#curves figure", has_text="source classification")
        heights = [chart.locator(selector).bounding_box()["height"] for selector in ("polyline", ".axes")]
        assert heights[0] > 0.8 * heights[1]
        assert page.locator("#curves polyline").count() == 3


def test_a_class_that_is_worse_than_in_the_parent_run_is_flagged_and_listed_first(run):
    directory, names = RunDirectory(run), [*toy.SPECIAL_NAMES[:2], "W" * 60]
    labels, before, after = names * 10, [names[0], names[1], names[0]] * 10, [names[0], "unknown", names[2]] * 10
    comparison = compare_predictions("<b>parent", labels, before, after)
    directory.write_metrics(directory.read_metrics().model_copy(update={"comparison": comparison}))
    assert write_report(directory).verdict.flags[0].classes == [names[1]]
    with open_page(run / "report.html", SHORT_PHONE) as page:
        rows = page.locator("#comparison tbody tr")
        expect(rows.first.locator("td")).to_have_text([f"{names[1]}worse", "10", "10", "0", "-10"])
        expect(rows.last.locator("td")).to_have_text([names[2], "10", "0", "10", "+10"])
        expect(page.locator("#verdict h2")).to_contain_text("Check this run")
        expect(page.locator("#classes tbody tr").first).to_contain_text("regressed")


def test_the_domain_gap_is_drawn_against_its_scale(run):
    gap = RunDirectory(run).read_metrics().verdict.gap
    with open_page(run / "report.html", SHORT_PHONE) as page:
        expect(page.locator("#gap")).to_contain_text(gap.format_summary())
        small_band = page.locator("#gap-scale .bands span").first.bounding_box()["width"]
        widths = [bar.bounding_box()["width"] for bar in page.locator("#gap-scale .bar").all()]
    expected = [max(2, small_band * measurement.distance / THRESHOLDS.small) for measurement in (gap.before, gap.after)]
    assert widths == pytest.approx(expected, rel=0.05, abs=1)
