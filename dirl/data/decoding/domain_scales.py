"""The choice of each domain's scale from high-bit-depth values to 8 bits."""

import math
from collections.abc import Sequence

from dirl.data.decoding.depth import compute_depth_ranges, detect_depth_maps
from dirl.data.decoding.value_range import PeakLevels, ValueScale, fit_scale, format_range
from dirl.data.reader import SplitReader
from dirl.data.validation.report import ValidationReport
from dirl.recipe.data import DataConfig


def find_scales(
    config: DataConfig, source: SplitReader, real: Sequence[SplitReader], report: ValidationReport
) -> tuple[ValueScale, ValueScale]:
    """Return the scales of the source and of the real images, from the readers' statistics, and note them."""
    real = [reader for reader in real if reader.samples]
    source_statistics = list(source.high_bit_depth_statistics.values())
    real_statistics = [image for reader in real for image in reader.high_bit_depth_statistics.values()]
    real_has_8bit_images = any(reader.has_8bit_images for reader in real)
    source_scale = fit_scale(source_statistics, source.has_8bit_images, config.source_range)
    real_scale = fit_scale(real_statistics, real_has_8bit_images, config.target_range)

    is_single_channel = not any(math.isnan(image.centre) for image in source_statistics + real_statistics)
    supports_depth = source_statistics and is_single_channel and not (source.has_8bit_images or real_has_8bit_images)
    looks_like_depth = detect_depth_maps(source_statistics, source.samples) or (
        bool(real) and detect_depth_maps(real_statistics, real[0].samples)
    )
    if config.depth == "auto":
        use_depth = looks_like_depth and not (config.source_range or config.target_range)
        if looks_like_depth and not supports_depth:
            report.notes.append(
                "Some images look like depth maps, but are read as intensities, as others have 8 bits or colour. "
                "For depth, save both domains as 16-bit or floating-point distances."
            )
    else:
        use_depth = config.depth
        if use_depth and not supports_depth:
            report.problems.append(
                "data.depth=true needs 16-bit or floating-point images of one channel in both domains."
            )
    if use_depth and supports_depth:
        labels = [source.samples[row].label for row in source.high_bit_depth_statistics]
        source_range, real_range = compute_depth_ranges(source_statistics, labels, real_statistics)
        source_scale = ValueScale(config.source_range or source_range, source_scale.levels, depth=True)
        real_scale = ValueScale(config.target_range or real_range, real_scale.levels, depth=True)
        remedy = " If they are intensity images, set data.depth=false." if config.depth == "auto" else ""
        report.notes.append(f"The images are read as depth maps, and their holes are filled.{remedy}")

    for key, scale, statistics in (
        ("data.source_range", source_scale, source_statistics),
        ("data.target_range", real_scale, real_statistics),
    ):
        if statistics:
            origin = " relative to each crop's median" if scale.centred else ""
            report.notes.append(f"{key}: values of over 8 bits are read as {format_range(scale.range)}{origin}.")
    if not real and not config.target_range:
        # Real images at inference may have 8 bits, whatever the source's bit depth.
        levels = source_scale.levels or PeakLevels()
        if levels.eight_bit == "none":
            levels = levels._replace(eight_bit="some")
        real_scale = source_scale._replace(levels=levels)
    return source_scale, real_scale
