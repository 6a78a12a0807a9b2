"""Detects masks and depth maps that are stored with renders, so that they are not used as training images."""

import re

_MAP_WORDS = r"masks?|depths?|normals?|seg|segmap|segmentation|semantic|instance|distance|albedo"
_MAP_WORDS += r"|labels?|annotations?|gt|ground_?truth|disparity"
MAP_WORD = re.compile(rf"(?<![a-z])({_MAP_WORDS})(?![a-z])")
_MODALITY_WORD = re.compile(
    rf"(?<![a-z])({_MAP_WORDS}|rgba?|colou?rs?|images?|img|renders?|id|to|camera|plane|visib)(?![a-z])"
)
_IMAGE_DIRECTORY = re.compile(r"rgba?|colou?rs?|images?|img|renders?")


def find_auxiliary_map(files: list[str]) -> tuple[str, str] | None:
    """Return the first (map, image) pair in `files` whose paths differ only by words such as `mask` and `rgb`.

    A class that is named `mask` or `normal` has no corresponding image, so it does not match.
    """
    map_files = [file for file in files if MAP_WORD.search(file.lower())]
    if not map_files:
        return None
    map_file_set = set(map_files)
    images = {_strip_modality_words(file): file for file in files if file not in map_file_set}
    for map_file in map_files:
        image = images.get(_strip_modality_words(map_file))
        if image and _are_in_parallel_directories(map_file, image):
            return map_file, image
    return None


def _strip_modality_words(file: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", _MODALITY_WORD.sub(" ", file.lower().rpartition(".")[0])))


def _are_in_parallel_directories(map_file: str, image: str) -> bool:
    """Return True for `mask/1.png` and `rgb/1.png`, but False for `mask/1.png` and `camera/1.png`: two classes."""
    map_parts, image_parts = (path.lower().split("/")[:-1] for path in (map_file, image))
    return all(part in map_parts or _IMAGE_DIRECTORY.fullmatch(part) for part in image_parts)
