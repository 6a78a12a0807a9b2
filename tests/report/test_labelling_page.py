"""Input errors on the labelling page, in a real browser."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

import toy
from browser import (
    SHORT_PHONE,
    choose_label,
    download_table,
    list_displayed_paths,
    needs_chromium,
    open_page,
)
from dirl.data.image_store import ImageStore
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.metrics.thumbnails import encode_jpeg
from dirl.report.labelling import LabellingPage, LabelQuery
from dirl.report.update_command import UpdateCommand

pytestmark = needs_chromium
LABELS = [*toy.CLASSES, *(f"part_{number}" for number in range(30)), "unknown"]
# Whether each point near the corners and at the centre of an element is in the viewport, with nothing above it.
IS_UNCOVERED = """element => {
  const { left, top, width, height } = element.getBoundingClientRect(), offsets = [0.05, 0.5, 0.95];
  const isOwnPoint = (x, y) => element.contains(document.elementFromPoint(left + x * width, top + y * height));
  return offsets.every(x => offsets.every(y => isOwnPoint(x, y)));
}"""


@pytest.fixture
def page_file():
    """A page with four groups of nine photos, named by their rows. The prediction for each is `across`."""
    images, labels = toy.make_shapes(36)
    photos = SampleSet([Sample(f"{row}.png") for row in range(36)], ImageStore.from_arrays(list(images)), 0 * labels)
    groups = [LabelQuery([*range(start, start + 9)], [0, 2, 1], 1200) for start in range(0, 36, 9)]
    page = LabellingPage(photos, LABELS, len(LABELS) - 1, {0: encode_jpeg(images[0])}, groups, [])
    page.write_page(file := Path("to_label.html"), UpdateCommand(Path("run").resolve(), Path("to_label.csv").resolve()))
    return file


def get_group_index(page):
    return int(Path(list_displayed_paths(page)[0]).stem) // 9


def double_click(page, selector):
    """Click twice at one position, whatever is under the pointer the second time."""
    page.locator(selector).first.hover()
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)


def test_a_double_click_acts_once(page_file):
    with open_page(page_file) as page:
        double_click(page, "#confirm")
        assert get_group_index(page) == 1
        # The chooser opens with a choice under the pointer, and closes with a photo under it.
        double_click(page, "#other")
        expect(page.locator("#chooser")).to_be_visible()
        assert get_group_index(page) == 1
        double_click(page, "#choices button:has-text('part_2')")
        assert (get_group_index(page), page.locator(".photo[aria-pressed=true]").count()) == (2, 0)
        assert [row["label"] for row in download_table(page)] == ["across"] * 9 + ["part_2"] * 9


def test_enter_confirms_after_escape_cancel_and_save(page_file):
    def open_chooser_and_escape():
        page.locator("#other").click()
        page.keyboard.press("Escape")

    def open_chooser_and_cancel():
        page.locator("#other").click()
        page.locator("#cancel").click()

    with open_page(page_file) as page:
        for action in (
            open_chooser_and_escape,
            open_chooser_and_cancel,
            lambda: download_table(page, lambda button: button.click()),
        ):
            index = get_group_index(page)
            action()
            page.keyboard.press("Enter")
            assert get_group_index(page) == index + 1
            expect(page.locator("#chooser")).to_be_hidden()
        page.locator("#unknown").press("Enter")  # a button that has the keyboard focus
        assert [row["label"] for row in download_table(page)] == ["across"] * 27 + ["unknown"] * 9


@pytest.mark.parametrize("device", [SHORT_PHONE, SHORT_PHONE | {"viewport": {"width": 667, "height": 331}}])
def test_on_a_short_screen_every_photo_and_button_is_visible(page_file, device):
    with open_page(page_file, device) as page:
        for element in page.locator(".photo, #actions button, #proposed strong").all():
            assert element.evaluate(IS_UNCOVERED)
        assert min(photo.bounding_box()["height"] for photo in page.locator(".photo").all()) > 60
        page.locator("#confirm").hover()
        box = page.locator("#confirm").bounding_box()
        for _ in range(2):
            page.touchscreen.tap(box["x"] + 10, box["y"] + 10)
        assert get_group_index(page) == 1


def test_a_dropped_photo_can_have_its_own_label(page_file):
    with open_page(page_file) as page:
        page.keyboard.press("2")
        choose_label(page, "l", "down")
        page.locator(".photo").nth(2).click()
        page.get_by_role("button", name="Label it").click()
        page.locator("#choices button", has_text="unknown").click()
        for key in ("4", "5", "l", "Enter"):
            page.keyboard.press(key)  # photo 5 gets the next most probable class
        page.reload()
        expect(page.locator(".relabel")).to_contain_text(["down", "unknown", "Label it", "ring"])
        page.keyboard.press("Enter")
        # Restoring a photo discards its own label. One in an unanswered group is saved.
        for number in "12":
            page.keyboard.press(number)
            choose_label(page, "l", "ring")
        page.keyboard.press("1")
        labels = {int(Path(row["path"]).stem): row["label"] for row in download_table(page)}
    assert labels == dict.fromkeys([0, 5, 6, 7, 8], "across") | {1: "down", 2: "unknown", 4: "ring", 10: "ring"}
