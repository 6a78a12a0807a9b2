"""Expands videos, animations and multi-page files to their frames."""

import math
import os
from collections.abc import Sequence

from dirl.data.decoding.frames import is_video, list_frames, supports_multiple_frames
from dirl.data.decoding.images import BadImageError
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.entry import Entry
from dirl.data.samples import Sample
from dirl.errors import format_examples


def expand_sequences[Item: (Sample, AnnotatedImage)](entry: Entry, items: list[Item]) -> list[Item]:
    """Replace each item that refers to a whole multi-frame file by one item per frame, with the same annotations."""
    sources: dict[str, None] = dict.fromkeys(item.source for item in items if item.row is None)
    sequences: list[str] = [source for source in sources if supports_multiple_frames(source)]
    if not sequences:
        return items
    photo_stems = {os.path.splitext(path)[0] for path in sources if path.lower().endswith((".heic", ".jpg", ".jpeg"))}
    live_clips = {
        path for path in sequences if entry.files and path.lower().endswith(".mov") and path[:-4] in photo_stems
    }
    if live_clips:
        entry.add_note(
            f"the clips of {len(live_clips):,} Live Photos are left out: {format_examples(sorted(live_clips))}."
        )
    frame_indices = {source: [] if source in live_clips else _list_frame_indices(entry, source) for source in sequences}
    expanded, subsampled = [], {}
    for item in items:
        if (indices := frame_indices.get(item.source)) is None:
            expanded.append(item)
        elif not indices:
            continue
        elif item.frame is not None and item.frame > indices[-1]:
            entry.report.bad_images.append(f"{item.path} is past the last frame, which is {indices[-1]}")
        elif item.frame is not None or (len(indices) == 1 and not is_video(item.source)):
            expanded.append(item)
        else:
            stride = 1
            if is_video(item.source) and not entry.role.every_frame:
                stride = max(1, math.ceil(len(indices) / entry.config.max_frames))
            if stride > 1:
                subsampled[item.source] = f"one in {stride} of the {len(indices):,} frames of {item.source}"
            expanded += [item._replace(frame=index) for index in indices[::stride]]
    if subsampled:
        details = format_examples(list(subsampled.values()))
        entry.add_note(
            f"long videos are subsampled to data.max_frames={entry.config.max_frames}, by reading {details}."
        )
    return expanded


def _list_frame_indices(entry: Entry, source: str) -> Sequence[int]:
    try:
        indices, declared_count = list_frames(source)
    except BadImageError as error:
        entry.report.bad_images.append(f"{source} {error}")
        return []
    # Some containers only estimate their frame count.
    if declared_count > 1.1 * len(indices) + 2:
        entry.add_note(
            f"{source} has {len(indices):,} of the {declared_count:,} frames that it states. It may be truncated."
        )
    return indices
