from pathlib import Path

import numpy as np
from PIL import Image

from dirl.storage.files import is_intact_png


def test_truncated_or_zeroed_png_is_detected():
    file = Path("a.png")
    assert not is_intact_png(file)
    Image.fromarray(np.random.default_rng(0).integers(1, 256, (1, 1, 4), np.uint8)).save(file)
    assert is_intact_png(file)
    content = file.read_bytes()
    for size in range(0, len(content), 3):
        tail = content[size:]
        for suffix in (b"", bytes(len(tail)), bytes(len(tail[:8])) + tail[8:]):
            file.write_bytes(content[:size] + suffix)
            assert not is_intact_png(file)
