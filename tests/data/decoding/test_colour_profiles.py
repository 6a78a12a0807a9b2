import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from dirl.data.decoding.decode_warnings import DecodeWarning
from dirl.data.decoding.images import decode_image

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
ENCODED_RAMP = 255 * np.where(RAMP > 0, 1.055 * (RAMP / 255) ** (1 / 2.4) - 0.055, 0)


def build_profile(gamma, is_grey=False):
    """Return a profile that is named sRGB, and whose tone curve is a plain `gamma`."""
    profile = bytearray(SRGB_PROFILE)
    struct.pack_into(">HHi", profile, profile.index(b"para") + 8, 0, 0, round(gamma * 65536))
    return bytes(profile.replace(b"RGB XYZ ", b"GRAYXYZ ").replace(b"rTRC", b"kTRC") if is_grey else profile)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(
    ("mode", "is_grey"), [("RGB", False), ("RGBA", False), ("P", False), ("L", False), ("L", True), ("LA", True)]
)
def test_linear_profile_is_applied(name, mode, is_grey):
    image = Image.fromarray(RAMP).convert(mode)
    if "A" in mode:
        image.putalpha(Image.fromarray(RAMP.T))
    image.save(name, icc_profile=build_profile(1, is_grey))
    decoded = decode_image(name)
    pixels = np.asarray(decoded.pixels)
    np.testing.assert_allclose(pixels[..., 1], ENCODED_RAMP, atol=2)
    assert "A" not in mode or np.array_equal(pixels[..., 3], RAMP.T)
    assert not decoded.warnings
    assert np.array_equal(np.asarray(decode_image(name, apply_profile=False).pixels)[..., 1], RAMP)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_approximations_of_srgb_leave_pixels_unchanged(mode):
    for profile in (SRGB_PROFILE, build_profile(2.2, is_grey=mode == "L")):
        Image.fromarray(RAMP).convert(mode).save("a.png", icc_profile=profile)
        assert np.array_equal(np.asarray(decode_image("a.png").pixels)[..., 0], RAMP)


def test_colour_encodings_that_are_not_applied_are_reported():
    linear_gamma = PngImagePlugin.PngInfo()
    linear_gamma.add(b"gAMA", struct.pack(">I", 100_000))
    high_bit_depth = RAMP.astype(np.uint16) * 257
    for pixels, options, expected in (
        (RAMP, {"icc_profile": b"invalid"}, DecodeWarning.PROFILE_IGNORED),
        (RAMP, {"pnginfo": linear_gamma}, DecodeWarning.PROFILE_IGNORED),
        (high_bit_depth, {"icc_profile": build_profile(1, is_grey=True)}, DecodeWarning.PROFILE_IGNORED),
        (high_bit_depth, {"icc_profile": SRGB_PROFILE}, DecodeWarning.NONE),
    ):
        Image.fromarray(pixels).save("a.png", **options)
        decoded = decode_image("a.png")
        assert decoded.warnings == expected
        assert np.array_equal(np.asarray(decoded.pixels)[..., 0], pixels)
