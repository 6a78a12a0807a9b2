"""Video of over 8 bits, and video with non-square pixels."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from dirl.data.decoding.decode_warnings import DecodeWarning
from dirl.data.decoding.frames import read_frames
from dirl.data.decoding.sample_decoder import Framing, decode_samples
from dirl.data.decoding.value_range import ValueScale
from dirl.data.samples import Box, Sample


def save_raw_video(planes, pixel_format, aspect_ratio="1:1"):
    """Write one YUV4MPEG2 frame. FFmpeg identifies the container by its content."""
    height, width = planes.shape[-2:]
    header = f"YUV4MPEG2 W{width} H{height} F10:1 Ip A{aspect_ratio} C{pixel_format}\nFRAME\n"
    Path("a.avi").write_bytes(header.encode() + planes.tobytes())
    return "a.avi"


def decode_frame(path, size, fit="pad", box=None, scale=None):
    return next(decode_samples([Sample(path, box=box, frame=0)], Framing(size, fit, 0, 1, None), scale))


def test_16_bit_grey_video_retains_all_bits():
    pixels = np.arange(24 * 34, dtype=np.uint16).reshape(24, 34) * 5
    options = [cv2.VIDEOWRITER_PROP_DEPTH, cv2.CV_16U, cv2.VIDEOWRITER_PROP_IS_COLOR, 0]
    video = cv2.VideoWriter("a.mkv", cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"FFV1"), 10, (34, 24), options)
    for offset in range(3):
        video.write(pixels + offset)
    video.release()
    assert np.array_equal([frame.pixels[..., 0] for frame in read_frames("a.mkv", [0, 2])], [pixels, pixels + 2])
    result = decode_frame("a.mkv", pixels.shape, scale=ValueScale((0, 4095)))
    np.testing.assert_allclose(result.pixels[..., 0], pixels * (255 / 4095), atol=0.51)
    assert not result.warnings


@pytest.mark.parametrize(("pixel_format", "plane_count"), [("mono12", 1), ("444p10", 3), ("444p16", 3)])
def test_reduction_to_8_bits_is_reported(pixel_format, plane_count):
    path = save_raw_video(np.full((plane_count, 16, 16), 512, "<u2"), pixel_format)
    assert DecodeWarning.BIT_DEPTH_REDUCED in decode_frame(path, (16, 16)).warnings


@pytest.mark.parametrize("fit", ["pad", "crop"])
@pytest.mark.parametrize("box", [None, Box(4, 4, 24, 40)])
@pytest.mark.parametrize("transpose", [False, True])
def test_square_object_in_anamorphic_video_is_square(fit, box, transpose):
    pixels = np.zeros((48, 32), np.uint8)
    pixels[14:34, 11:21] = 255
    if transpose:
        pixels, box = pixels.T, box and Box(box.y, box.x, box.h, box.w)
    result = decode_frame(save_raw_video(pixels, "mono", "1:2" if transpose else "2:1"), (64, 64), fit, box)
    mask = result.pixels[..., 0] > 127
    assert mask.any(axis=0).sum() == pytest.approx(mask.any(axis=1).sum(), abs=1)
    assert mask[32, 32]
    assert result.warnings == DecodeWarning.ASPECT_RATIO_APPLIED


@pytest.mark.parametrize("aspect_ratio", ["0:0", "1:1", "1280:1281"])
def test_nearly_square_pixels_are_unchanged(aspect_ratio):
    pixels = np.arange(256, dtype=np.uint8).reshape(16, 16)
    result = decode_frame(save_raw_video(pixels, "mono", aspect_ratio), (16, 16))
    assert np.array_equal(result.pixels[..., 0], pixels)
    assert not result.warnings
