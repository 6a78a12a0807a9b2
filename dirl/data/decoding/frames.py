"""Multi-frame files: videos, animations and multi-page TIFFs. Frame indices start at 0."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from PIL import ExifTags, Image

from dirl.data.decoding.decode_warnings import DecodeWarning
from dirl.data.decoding.images import (
    BadImageError,
    DecodedImage,
    compute_pixel_aspect_ratio,
    decode_page,
    decode_with_opencv,
    needs_opencv,
    open_image,
    open_video,
    translate_decode_errors,
)
from dirl.data.formats.names import VIDEO_SUFFIXES

MULTI_PAGE_SUFFIXES = (".tif", ".tiff", ".gif", ".webp")
# The bits of a TIFF's NewSubfileType tag that mark a page as a thumbnail or a mask.
AUXILIARY_PAGE_FLAGS = 0b101
# FFmpeg's four-byte tags of little-endian pixel formats. The last byte is the bit count, per channel for grey, planar
# and Bayer formats, and per pixel for packed ones. A big-endian format has the reversed tag.
HIGH_BIT_DEPTH_TAG = re.compile(rb"([YG][1-4].|\xba..)[\x09-\x20]|(RGB|BGR)\x30|(RBA|BRA)\x40", re.DOTALL)
GREY_16_BIT_TAG = b"Y1\0\x10"  # the only format of over 8 bits that OpenCV can return unconverted


class FramePastEndError(BadImageError):
    """The frame is past the last decodable one: a trimmed or damaged video has more packets than frames."""


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def supports_multiple_frames(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES + MULTI_PAGE_SUFFIXES)


def list_frames(path: str) -> tuple[Sequence[int], int]:
    """Return the frame indices of `path` without decoding, and the frame count in a video's header (else 0)."""
    import cv2

    with translate_decode_errors():
        if is_video(path):
            with open_video(path) as video:
                declared_count, count = int(video.get(cv2.CAP_PROP_FRAME_COUNT)), 0
                video.set(cv2.CAP_PROP_FORMAT, -1)  # read packets without decoding them
                while video.grab():
                    count += 1
            if not count:
                raise BadImageError("has no frames")
            return range(count), declared_count
        if needs_opencv(path):
            return range(max(1, cv2.imcount(path, cv2.IMREAD_UNCHANGED))), 0
        with open_image(path) as image:
            indices = range(getattr(image, "n_frames", 1))
            return [index for index in indices if len(indices) == 1 or _is_page(image, index)] or [0], 0


def _is_page(image: Any, index: int) -> bool:
    if image.format != "TIFF":
        return True
    image.seek(index)
    return not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & AUXILIARY_PAGE_FLAGS


def read_frames(path: str, indices: Sequence[int]) -> Iterator[DecodedImage | BadImageError]:
    """Yield the frame, or its error, for each of the ascending `indices`. Video seeks are inexact, so none is used."""
    failure: BadImageError | None = None
    with closing((_read_video_frames if is_video(path) else _read_pages)(path, indices)) as frames:
        for _ in indices:
            try:
                with translate_decode_errors():
                    result = failure or next(frames)
            except BadImageError as error:
                result = failure = error
            yield result


def _read_pages(path: str, indices: Sequence[int]) -> Generator[DecodedImage]:
    if needs_opencv(path):
        yield from (decode_with_opencv(path, index) for index in indices)
        return
    with open_image(path) as image:
        for index in indices:
            image.seek(index)
            decoded = decode_page(image, path, index)
            # Pillow decodes the next page into the same buffer.
            yield decoded._replace(pixels=decoded.pixels.copy())


def _read_video_frames(path: str, indices: Sequence[int]) -> Generator[DecodedImage]:
    import cv2

    with open_video(path) as video:
        format_tag = (int(video.get(cv2.CAP_PROP_CODEC_PIXEL_FORMAT)) & 0xFFFFFFFF).to_bytes(4, "little")
        aspect_ratio = _read_pixel_aspect_ratio(video)
        warnings = DecodeWarning.NONE if aspect_ratio == 1 else DecodeWarning.ASPECT_RATIO_APPLIED
        if format_tag == GREY_16_BIT_TAG:
            video.set(cv2.CAP_PROP_CONVERT_RGB, 0)
        elif HIGH_BIT_DEPTH_TAG.match(format_tag) or HIGH_BIT_DEPTH_TAG.match(format_tag[::-1]):
            warnings |= DecodeWarning.BIT_DEPTH_REDUCED
        grabbed_count = 0
        for index in indices:
            while grabbed_count <= index:
                if not video.grab():
                    raise (FramePastEndError if grabbed_count else BadImageError)("cannot be decoded")
                grabbed_count += 1
            is_decoded, pixels = video.retrieve()
            if not is_decoded:
                raise BadImageError("cannot be decoded")
            image = pixels[..., None] if pixels.ndim == 2 else Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
            yield DecodedImage(image, warnings=warnings, pixel_aspect_ratio=aspect_ratio)


def _read_pixel_aspect_ratio(video: Any) -> float:
    """Return the pixel aspect ratio of the open `video`, after its rotation."""
    import cv2

    ratio = compute_pixel_aspect_ratio(video.get(cv2.CAP_PROP_SAR_NUM), video.get(cv2.CAP_PROP_SAR_DEN))
    return 1 / ratio if video.get(cv2.CAP_PROP_ORIENTATION_META) % 180 == 90 else ratio
