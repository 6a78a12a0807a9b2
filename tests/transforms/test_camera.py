import os
import subprocess
import sys

import numpy as np
import pytest

import toy
from dirl import DirlError
from dirl.transforms.camera import CameraPipeline

COPIES = toy.make_shapes(1)[0].repeat(100, axis=0)
NO_REFERENCES = COPIES[:0]


def test_output_is_seeded_and_differs_between_images_and_seeds():
    camera = CameraPipeline(["preset"], (16, 16))
    first, repeated, other = (camera.apply_effects(COPIES, NO_REFERENCES, seed) for seed in (1, 1, 2))
    assert np.array_equal(first, repeated)
    assert len(np.unique(np.concatenate([first, other]), axis=0)) > 1.4 * len(COPIES)


def test_effects_are_applied_independently():
    camera = CameraPipeline([{"InvertImg": {"p": 0.5}}, {"ToGray": {"p": 0.5}}], (16, 16))
    assert len(np.unique(camera.apply_effects(COPIES, NO_REFERENCES, 0), axis=0)) == 4


@pytest.mark.parametrize(
    ("name", "arguments"), [("FDA", {"beta_limit": [0.2, 0.3]}), ("HistogramMatching", {"blend_ratio": [1, 1]})]
)
def test_reference_effects_match_the_brightness_of_the_references(name, arguments):
    bright_references = np.random.default_rng(0).integers(180, 220, COPIES.shape, np.uint8)
    outputs = CameraPipeline([{name: arguments | {"p": 1}}], (16, 16)).apply_effects(COPIES, bright_references, 0)
    assert COPIES.mean() < 100
    assert outputs.mean() > 150


@pytest.mark.parametrize(
    ("effect", "message"),
    [
        ("MotionBlurr", "Did you mean 'MotionBlur'"),
        ("Rotate", "no pixel-level 'Rotate'"),
        ({"GaussNoise": {"var_limit": 3}}, "var_limit"),
        ({"MedianBlur": {"radius": 3}}, "radius"),
        ({"InvertImg": {"amount": 3}}, "amount"),
        ({"Blur": {"p": 7}}, "Blur fails"),
        ("Normalize", "8-bit colour image"),
    ],
)
def test_invalid_effect_raises_with_its_cause(effect, message):
    with pytest.raises(DirlError, match=message):
        CameraPipeline([effect], (16, 16))


@pytest.mark.parametrize("name", ["MedianBlur", "ToSepia", "InvertImg"])
def test_effects_without_their_own_schema_are_applied(name):
    outputs = CameraPipeline([{name: {"p": 1}}], (16, 16)).apply_effects(COPIES[:2], NO_REFERENCES, 0)
    assert not np.array_equal(outputs, COPIES[:2])


def test_pipeline_makes_no_network_requests():
    code = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, _: event in ('socket.getaddrinfo', 'socket.connect') and os._exit(9))\n"
        "from dirl.transforms.camera import CameraPipeline\n"
        "CameraPipeline(['preset', 'FDA'], (16, 16))"
    )
    environment = {name: value for name, value in os.environ.items() if "ALBUMENTATIONS" not in name}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
