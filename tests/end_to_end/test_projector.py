"""TensorBoard's projector in a real browser."""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import toy

NAMES = ["<b>x</b>", "a\tb", "=1+1"]


@pytest.fixture
def server_url(data):
    """The URL of a TensorBoard server for a moved run. Its images are magenta, which the page does not use."""
    for name, seed in (("source", 0), ("target", 1), ("test", 2)):
        images, labels = toy.make_shapes(45, seed)
        np.savez(f"{name}.npz", images=(255 - images // 3) * np.uint8([1, 0, 1]), labels=np.array(NAMES)[labels])
    shutil.move(toy.fit(*data, "log.snapshots=2").folder, "moved")
    command = [sys.executable, "-m", "tensorboard.main", "--logdir=moved", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(match[0] for line in server.stderr if (match := re.search(r"http://127.0.0.1:\d+/", line)))
        finally:
            server.terminate()


@pytest.mark.skipif(toy.CHROMIUM is None, reason="needs Chromium on the PATH")
def test_the_projector_shows_both_domains_with_thumbnails_at_each_stage(server_url):
    rows = [
        line.split("\t") for line in Path("moved/tensorboard/dirl/embeddings/000_metadata.tsv").read_text().splitlines()
    ]
    assert rows[0] == ["domain", "label", "prediction", "correct", "path"]
    assert {(row[0], row[1]) for row in rows[1:]} == {
        (domain, name) for domain in ("source", "target") for name in ("<b>x</b>", "a\\tb", "=1+1")
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=toy.CHROMIUM, args=["--enable-unsafe-swiftshader"])
        page = browser.new_page(viewport={"width": 1300, "height": 800})
        page.route(lambda url: not url.startswith((server_url, "data:", "blob:")), lambda route: route.abort())
        page.goto(f"{server_url}#projector")
        frame = page.frame_locator("iframe").frame_locator("iframe")
        expect(frame.locator(".numDataPoints")).to_have_text("90", timeout=60_000)
        for stage in ("step 0 (start)", "step 3 (during)", "step 6 (after)"):
            expect(frame.locator("paper-item", has_text=stage)).to_have_count(1)
        for _ in range(40):
            red, green, blue = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), int).T
            if (magenta_count := ((red - green > 60) & (blue - green > 60)).sum()) > 2000:
                break
            page.wait_for_timeout(500)
        assert magenta_count > 2000
