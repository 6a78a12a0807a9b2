"""Decoding of image files to the pixels that an image viewer shows."""

import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from dirl.data.decoding.colour_profiles import check_colour_encoding, convert_to_srgb
from dirl.data.decoding.decode_warnings import DecodeWarning
from dirl.data.formats.names import VIDEO_SUFFIXES
from dirl.errors import get_first_line

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
CFA_PHOTOMETRIC = 32803  # a TIFF's PhotometricInterpretation for a colour filter array
HEIF_HEADER = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)", re.DOTALL)
# Encoders state ratios such as 1280:1281 after rounding a frame's size. Those pixels count as square.
ASPECT_RATIO_TOLERANCE = 0.01

# OpenCV's and FFmpeg's logs about a damaged file would obscure dirl's message, which names the file.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")

# MAX_PIXELS is lower than Pillow's own limit, and has its own message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class BadImageError(Exception):
    """One image cannot be used. The message is worded to follow the image's name."""


class DecodedImage(NamedTuple):
    """An image after EXIF orientation: 8-bit RGB or RGBA, or an unscaled high-bit-depth array [H, W, 1, 3 or 4]."""

    pixels: Image.Image | NDArray[Any]
    reduction: float = 1.0  # the size in the file divided by the decoded size
    warnings: DecodeWarning = DecodeWarning.NONE
    pixel_aspect_ratio: float = 1.0  # a pixel's displayed width divided by its height

    @property
    def size(self) -> tuple[int, int]:
        """The width and height."""
        return self.pixels.size if isinstance(self.pixels, Image.Image) else self.pixels.shape[1::-1]

    def add_warnings(self, warnings: DecodeWarning) -> DecodedImage:
        """Return a copy that also has `warnings`."""
        return self._replace(warnings=self.warnings | warnings) if warnings else self


@contextmanager
def translate_decode_errors() -> Iterator[None]:
    """Re-raise any exception that a damaged file causes as `BadImageError`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise BadImageError(f"is over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise BadImageError("is not an image of a supported type") from None
    except BadImageError, MemoryError:
        raise
    except Exception as error:  # decoders raise many types, from KeyError to RuntimeError
        raise BadImageError(f"cannot be read ({getattr(error, 'strerror', None) or get_first_line(error)})") from None


def open_image(path: str) -> Image.Image:
    """Open `path` lazily, with only the decoders in `FORMATS`, or as HEIF."""
    try:
        return Image.open(path, formats=FORMATS)
    except Image.UnidentifiedImageError:
        with open(path, "rb") as stream:
            if not HEIF_HEADER.match(stream.read(12)):
                raise
    try:
        from pillow_heif import register_heif_opener
    except ModuleNotFoundError:
        raise BadImageError(
            "is a HEIC image, which needs the extra 'heic'. In dirl's directory, run: pip install '.[heic]'"
        ) from None
    register_heif_opener()
    return Image.open(path, formats=["HEIF"])


@contextmanager
def open_video(path: str) -> Iterator[Any]:
    """Yield a `cv2.VideoCapture` of `path` that applies the video's rotation."""
    import cv2

    os.stat(path.encode())  # OpenCV does not report a missing file, and cannot open a non-Unicode path
    video = cv2.VideoCapture(os.path.abspath(path), cv2.CAP_FFMPEG)
    try:
        if not video.isOpened():
            raise BadImageError("is damaged, or is not a video of a supported type")
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        _check_size(video.get(cv2.CAP_PROP_FRAME_WIDTH), video.get(cv2.CAP_PROP_FRAME_HEIGHT))
        yield video
    finally:
        video.release()


def decode_image(path: str, min_side: int | None = None, *, apply_profile: bool = True) -> DecodedImage:
    """Decode the file at `path`. A JPEG may be decoded at a reduced size, which is far faster, down to `min_side`.

    A mask's values are identifiers, so it needs `apply_profile=False`, which ignores an ICC profile.
    """
    with translate_decode_errors():
        if needs_opencv(path):
            return decode_with_opencv(path)
        with open_image(path) as image:
            _check_size(*image.size)
            if not apply_profile:
                image.info.pop("icc_profile", None)
            full_width = image.width
            if min_side and image.format in ("JPEG", "MPO"):
                image.draft(None, (min_side, min_side))
            reduction = full_width / image.width
            decoded = decode_page(image, path)._replace(reduction=reduction)
            # A phone's JPEG may contain a preview, and the other multi-frame formats are listed frame by frame.
            has_extra_frames = image.format in ("PNG", "AVIF", "HEIF") and getattr(image, "n_frames", 1) > 1
            return decoded.add_warnings(DecodeWarning.EXTRA_FRAMES) if has_extra_frames else decoded


def decode_page(image: Any, path: str, page: int = 0) -> DecodedImage:
    """Decode the current page of the open `image`, which is index `page` of `path`."""
    _check_size(*image.size)
    warnings = _check_aspect_ratio(image.info)
    if _is_high_bit_depth_colour(image):
        return decode_with_opencv(path, page).add_warnings(warnings | check_colour_encoding(image.info))
    stored_channels = image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1) if image.format == "TIFF" else 0
    has_dropped_channel = stored_channels > len(image.mode.rstrip("X") if image.mode[0] in "RC" else image.getbands())
    if has_dropped_channel:
        warnings |= DecodeWarning.CHANNEL_IGNORED
    return convert_pil_image(image).add_warnings(warnings)


def compute_pixel_aspect_ratio(width: float, height: float) -> float:
    """Return the ratio of a pixel's `width` to its `height`, or 1 if it is nearly square or either is unset."""
    is_valid = 0 < width < math.inf and 0 < height < math.inf
    return width / height if is_valid and not math.isclose(width, height, rel_tol=ASPECT_RATIO_TOLERANCE) else 1.0


def _check_aspect_ratio(info: Mapping[Any, Any]) -> DecodeWarning:
    """Return a warning if Pillow's `info` states non-square pixels. Most viewers ignore that in a still image."""
    resolution = next((info[key] for key in ("dpi", "aspect", "jfif_density", "resolution") if key in info), (1, 1))
    with suppress(TypeError, ValueError):  # a malformed tag
        if compute_pixel_aspect_ratio(*map(float, resolution)) != 1:
            return DecodeWarning.ASPECT_RATIO_IGNORED
    return DecodeWarning.NONE


def read_oriented_size(path: str) -> tuple[int, int]:
    """Return the (width, height) that `decode_image` would produce, from the header alone if possible."""
    with translate_decode_errors():
        if path.lower().endswith(VIDEO_SUFFIXES):
            with open_video(path) as video:
                return video.read()[1].shape[1::-1]
        if path.lower().endswith((".tif", ".tiff")):
            return decode_image(path).size
        with open_image(path) as image:
            # If a PNG has no EXIF chunk before its pixel data, `getexif` decodes the whole image.
            exif = image.getexif() if image.format != "PNG" or "exif" in image.info else {}
            return (image.height, image.width) if exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else image.size


def _check_size(width: float, height: float) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def convert_pil_image(image: Image.Image) -> DecodedImage:
    """Return `image` with its EXIF orientation applied, in sRGB. `image` is not modified."""
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return DecodedImage(np.asarray(image)[..., None], warnings=check_colour_encoding(image.info, "L"))
    pixels, warnings = convert_to_srgb(image)
    return DecodedImage(pixels, warnings=warnings)


def convert_array(pixels: NDArray[Any]) -> DecodedImage:
    """Return `pixels` [H, W, C] as an RGB or RGBA image if they are uint8, else unscaled."""
    if pixels.dtype != np.uint8:
        return DecodedImage(pixels)
    return DecodedImage(
        Image.fromarray(pixels[..., 0]).convert("RGB") if pixels.shape[2] == 1 else Image.fromarray(pixels)
    )


def _is_high_bit_depth_colour(image: Any) -> bool:
    """Return whether `image` is 16-bit colour. Pillow keeps only the top byte: 4 bits of a 12-bit camera's signal."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if image.format == "TIFF":
        return max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (8,))) > 8
    if image.format == "PPM":
        return image.tile[0][0] == "ppm" and image.tile[0][3][-1] > 255
    return image.format == "PNG" and ";16" in image.tile[0][3]


def needs_opencv(path: str) -> bool:
    """Return whether `path` is a TIFF that Pillow cannot open, such as one with floating-point colour."""
    if not path.lower().endswith((".tif", ".tiff")):
        return False
    try:
        open_image(path).close()
    except Image.UnidentifiedImageError:
        with open(path, "rb") as stream:
            return stream.read(2) in (b"II", b"MM")
    return False


def _read_tiff_tags(path: str) -> Mapping[int, Any]:
    """Return the tags of the first page of `path`, or none if it is not a TIFF."""
    with open(path, "rb") as stream:
        if (header := stream.read(16))[:2] not in (b"II", b"MM"):
            return {}
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if b"+" in header[2:4] else header[:8])
        stream.seek(tags.next)
        tags.load(stream)
    return tags


def _check_channels(tags: Mapping[int, Any]) -> None:
    """Reject a TIFF with planar channels or an unsupported channel count, which OpenCV would decode as noise."""
    if tags.get(ExifTags.Base.PhotometricInterpretation) == CFA_PHOTOMETRIC:
        raise BadImageError("is a raw Bayer mosaic. Demosaic it, and save it as RGB")
    channels = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    if channels not in (1, 3, 4) or (channels > 1 and tags.get(ExifTags.Base.PlanarConfiguration) == 2):
        raise BadImageError(f"has {channels} channels in a layout that is not read. Save grey or interleaved RGB")


def decode_with_opencv(path: str, page: int = 0) -> DecodedImage:
    """Decode index `page` of `path` at its full bit depth."""
    import cv2

    tags = _read_tiff_tags(path)
    _check_channels(tags)
    if page:
        pages = cv2.imreadmulti(path.encode().decode(), page, 1, flags=cv2.IMREAD_UNCHANGED)[1]
    pixels = next(iter(pages), None) if page else cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise BadImageError("is damaged, or has a type of pixel that is not read")
    _check_size(*pixels.shape[:2])
    mode = "L" if pixels.ndim == 2 else "RGB"
    decoded = convert_array(pixels[..., None] if mode == "L" else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]])
    return decoded.add_warnings(check_colour_encoding({"icc_profile": tags.get(TiffImagePlugin.ICCPROFILE)}, mode))
