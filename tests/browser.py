"""Opening of the HTML pages as local files in Chromium."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

import pytest
from playwright.sync_api import sync_playwright

import toy

LAPTOP = {"viewport": {"width": 1366, "height": 768}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
SHORT_PHONE = PHONE | {"viewport": {"width": 375, "height": 553}}
MARKUP = ["</script><b>x</b>", "<img src=x onerror=alert(1)>", "{{ 1 }}\"'" + "W" * 90]

needs_chromium = pytest.mark.skipif(toy.CHROMIUM is None, reason="needs Chromium on the PATH")


@contextmanager
def open_page(file, device=LAPTOP):
    """Yield a copy of `file`, opened from an empty directory. Fail on any error, request or horizontal overflow."""
    errors = []

    def record_external_request(request):
        if not (request.url.startswith("data:") or request.is_navigation_request()):
            errors.append(request)

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=toy.CHROMIUM).new_page(**device)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", record_external_request)
        page.goto(Path(shutil.copy(file, mkdtemp(dir="."))).resolve().as_uri())
        assert fits_viewport(page)
        yield page
        assert fits_viewport(page)
        assert page.locator("b, img[src=x]").count() == 0
    assert errors == []


def fits_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def list_displayed_paths(page):
    """Return the paths of the photos in the current group of the labelling `page`."""
    return page.locator(".photo").evaluate_all("photos => photos.map(photo => photo.title)")


def download_table(page, press=lambda button: button.press("Enter")):
    """Save the CSV of the labelling `page` to the working directory, and return its rows."""
    with page.expect_download() as download:
        press(page.locator("#save"))
    download.value.save_as(download.value.suggested_filename)
    return toy.read_rows(download.value.suggested_filename)


def choose_label(page, key, label):
    """Open the class chooser of the labelling `page` with `key`, and choose `label`."""
    page.keyboard.press(key)
    page.keyboard.type(label)
    page.keyboard.press("Enter")


def label_group(page, labels):
    """Give each photo of the current group its entry in `labels`, using only the keyboard."""
    for number, label in enumerate(labels, 1):
        if label != labels[0]:
            page.keyboard.press(str(number))
            choose_label(page, "l", label)
    if page.locator("#proposed strong").text_content() == labels[0]:
        page.keyboard.press("Enter")
    else:
        choose_label(page, "c", labels[0])
