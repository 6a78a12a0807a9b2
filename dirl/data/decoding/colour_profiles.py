"""Conversion of 8-bit images to sRGB by their ICC profiles, and detection of colour encodings that are not applied."""

import io
import itertools
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from dirl.data.decoding.decode_warnings import DecodeWarning

# In 8-bit levels. It covers the approximations in compact sRGB profiles, and a plain gamma of 2.2.
SRGB_TOLERANCE = 10
PROBE_GREYS = [(level,) * 3 for level in range(0, 256, 15)]
PROBE_COLOURS = list(itertools.product((64, 128, 192), repeat=3))
PNG_GAMMA_RANGE = (0.4, 0.5)  # the values of a gAMA chunk that approximate sRGB
NON_SRGB_TRANSFERS = (8, 16, 18)  # linear, PQ and HLG, in the numbering of ITU-T H.273


def convert_to_srgb(image: Image.Image) -> tuple[Image.Image, DecodeWarning]:
    """Return an 8-bit `image` as sRGB in mode RGB or RGBA, and a warning if its colour encoding is not applied."""
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if not (profile := image.info.get("icc_profile")):
        return _convert_mode(image, mode), check_colour_encoding(image.info)
    try:
        transform = _build_srgb_transform(profile, image.mode)
    except OSError, TypeError, ImageCms.PyCMSError:
        return _convert_mode(image, mode), DecodeWarning.PROFILE_IGNORED
    if transform is None:
        return _convert_mode(image, mode), DecodeWarning.NONE
    if transform.input_mode == "L":  # a lookup table is far faster than the unoptimised transform
        table = transform.apply(Image.frombytes("L", (256, 1), bytes(range(256)))).getchannel("G").tobytes()
        converted = image.convert("L").point(list(table)).convert("RGB")
    else:
        converted = transform.apply(_convert_mode(image, transform.input_mode))
    if mode == "RGBA":
        converted.putalpha(_convert_mode(image, mode).getchannel("A"))
    return converted, DecodeWarning.NONE


def check_colour_encoding(info: Mapping[Any, Any], mode: str = "RGB") -> DecodeWarning:
    """Return `PROFILE_IGNORED` if Pillow's `info` of an image in `mode` states an encoding other than sRGB."""
    if profile := info.get("icc_profile"):
        try:
            transform = _build_srgb_transform(profile, mode)
            is_srgb = transform is None or _is_near_identity(transform, PROBE_GREYS + PROBE_COLOURS)
        except OSError, TypeError, ImageCms.PyCMSError:
            is_srgb = False
    elif "gamma" in info and "srgb" not in info:
        is_srgb = PNG_GAMMA_RANGE[0] <= info["gamma"] <= PNG_GAMMA_RANGE[1]
    else:
        is_srgb = (info.get("nclx_profile") or {}).get("transfer_characteristics") not in NON_SRGB_TRANSFERS
    return DecodeWarning.NONE if is_srgb else DecodeWarning.PROFILE_IGNORED


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "P" and mode == "RGB" and image.has_transparency_data:
        image = image.convert("RGBA")  # Pillow warns about the direct conversion
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB of an image in `mode` with the ICC `profile`, or None if it needs none."""
    embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    is_grey = Image.getmodebase(mode) == "L" and mode not in ("P", "PA")
    has_grey_profile = embedded.profile.xcolor_space == "GRAY"
    input_mode = "CMYK" if mode == "CMYK" else "L" if is_grey and has_grey_profile else "RGB"
    # Little CMS optimises a grey transform to a table that is too coarse for the shadows of a linear image.
    flags = ImageCms.Flags.NOCACHE | (ImageCms.Flags.NOOPTIMIZE if input_mode == "L" else ImageCms.Flags.NONE)
    transform = ImageCms.buildTransform(embedded, ImageCms.createProfile("sRGB"), input_mode, "RGB", flags=flags)
    if is_grey:
        return None if _is_near_identity(transform, PROBE_GREYS) else transform
    # The name alone is insufficient: linear profiles have names such as "Linear sRGB" and "sRGB-elle-V2-g10".
    has_srgb_name = "srgb" in (embedded.profile.profile_description or "").lower()
    return None if has_srgb_name and _is_near_identity(transform, PROBE_GREYS + PROBE_COLOURS) else transform


def _is_near_identity(transform: ImageCms.ImageCmsTransform, colours: Sequence[tuple[int, ...]]) -> bool:
    probe = Image.fromarray(np.array([colours], np.uint8)).convert(transform.input_mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(difference).max() <= SRGB_TOLERANCE)
