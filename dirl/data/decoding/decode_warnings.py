"""Warnings about decoded images, and their message templates."""

from enum import IntFlag, auto


class DecodeWarning(IntFlag):
    """Non-fatal anomalies of one sample. The pixel cache stores the values, so add new members last."""

    NONE = 0
    BLANK = auto()
    CHANNEL_IGNORED = auto()
    TRANSLUCENT = auto()
    NOT_FINITE = auto()
    EXTRA_FRAMES = auto()
    FRAME_PAST_END = auto()
    BOX_OUT_OF_BOUNDS = auto()
    CONVERTED = auto()
    CLIPPED = auto()
    BIT_DEPTH_REDUCED = auto()
    ASPECT_RATIO_APPLIED = auto()
    ASPECT_RATIO_IGNORED = auto()
    BAYER_MOSAIC = auto()
    PROFILE_IGNORED = auto()


# In a message, each template follows a count.
WARNING_TEMPLATES = {
    DecodeWarning.BLANK: "images or crops are blank: {names}. Check the camera, the renderer or the boxes.",
    DecodeWarning.CHANNEL_IGNORED: (
        "images have a fourth channel that looks like depth or other data, and is not used: {names}. "
        "If it is transparency, set data.alpha=transparency."
    ),
    DecodeWarning.TRANSLUCENT: (
        "images are mostly translucent: {names}. If their fourth channel is depth, set data.alpha=ignore."
    ),
    DecodeWarning.NOT_FINITE: "images hold NaN or infinite values, which are filled from their neighbours: {names}.",
    DecodeWarning.EXTRA_FRAMES: "files hold several frames, and only the main one is read: {names}. Save a TIFF.",
    DecodeWarning.FRAME_PAST_END: "frames at the end of a video cannot be decoded, and are left out: {names}.",
    DecodeWarning.BOX_OUT_OF_BOUNDS: (
        "boxes lie mostly outside their image: {names}. Are they in other units, or two corners?"
    ),
    DecodeWarning.CONVERTED: (
        "images have another bit depth or alignment than the rest, and are converted to theirs: {names}."
    ),
    DecodeWarning.CLIPPED: (
        "images have values outside {range}, which are clipped: {names}. {range_key} sets the range."
    ),
    DecodeWarning.BIT_DEPTH_REDUCED: (
        "frames are from video of over 8 bits, and are reduced to 8 bits: {names}. If they are HDR, depth or a small "
        "part of the range, save them as 16-bit PNG files, or as FFV1 video with the pixel format gray16le."
    ),
    DecodeWarning.ASPECT_RATIO_APPLIED: (
        "frames are from video with non-square pixels, and are stretched as a player shows them: {names}. "
        "Boxes and data.target_region are in stored pixels."
    ),
    DecodeWarning.ASPECT_RATIO_IGNORED: (
        "images state non-square pixels (unequal horizontal and vertical resolution), and are read with square "
        "pixels: {names}. If they look stretched, resize them."
    ),
    DecodeWarning.BAYER_MOSAIC: (
        "images look like raw Bayer mosaics, and are read without their colour: {names}. Demosaic them with the "
        "camera's pattern, as in cv2.cvtColor(raw, cv2.COLOR_BayerRGGB2BGR)."
    ),
    DecodeWarning.PROFILE_IGNORED: (
        "images have a colour profile or gamma that is not sRGB (such as linear) or is invalid, and their values are "
        "read as stored: {names}. If they are photos or renders, convert them to sRGB."
    ),
}
