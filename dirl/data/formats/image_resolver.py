"""Resolves the image references in annotation files, which are often stale: exports are moved, and servers rename."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from urllib.parse import unquote

from dirl.data.formats.entry import Entry
from dirl.data.formats.names import fold_name, is_image_name, list_files

MAX_PROBED_NAMES = 50
_ABSOLUTE_PATH_OR_URL = re.compile(r"/|[a-z][\w+.-]*:/", re.IGNORECASE)
# Label Studio adds this prefix to the name of each uploaded or exported image.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
_ANNOTATION_DIRECTORY = re.compile(r"ann(otations?|ots?)?|labels?|xmls?|jsons?", re.IGNORECASE)
IMAGE_DIRECTORIES = ("JPEGImages", "images", "Images", "image", "imgs", "img", "")


def get_dataset_root(file: Path) -> Path:
    """Return the root directory of the dataset that the annotation `file` belongs to."""
    return file.parent.parent if _ANNOTATION_DIRECTORY.fullmatch(file.parent.name) else file.parent


class ImageResolver:
    """Resolves the image `references` of one annotation `file`.

    It uses whichever of `directories`, relative to `file`, contains the most, and otherwise searches the whole dataset.
    """

    def __init__(
        self, entry: Entry, file: Path, references: Iterable[str], directories: Sequence[str] = (".",)
    ) -> None:
        self._entry, self._root, self._annotation_stem = entry, get_dataset_root(file), fold_name(file.stem)
        probes = list(islice(references, MAX_PROBED_NAMES))
        candidates = [os.path.normpath(file.parent / directory) for directory in directories]
        hit_counts = [sum(os.path.isfile(_join_path(directory, name)) for name in probes) for directory in candidates]
        self._directory, self._all_missing = candidates[hit_counts.index(max(hit_counts))], not max(hit_counts)
        self._resolved_paths: dict[str, str] = {}
        self._directory_listings: dict[str, dict[str, str]] = {}

    def __call__(self, reference: str) -> str:
        """Return the path for `reference`, whether or not it exists. Log it if it was found by its file name alone."""
        if reference not in self._resolved_paths:
            path, is_relocated = self._resolve_path(reference)
            self._resolved_paths[reference] = path
            if is_relocated:
                self._entry.parse_log.relocated_images[reference] = path
        return self._resolved_paths[reference]

    def resolve_unlogged(self, reference: str) -> str:
        """Return the path of an image that has no annotation, without counting it among the relocated images."""
        return self._resolve_path(reference)[0]

    def _resolve_path(self, reference: str) -> tuple[str, bool]:
        """Return the path, and whether it was found by a search for the file name."""
        path = _join_path(self._directory, reference)
        for candidate in (path, os.path.normpath(os.path.join(self._directory, reference))):
            if os.path.isfile(candidate):
                return candidate, False
        if os.path.isfile(disk_path := self._match_disk_spelling(path)):
            return disk_path, False
        posix_path = reference.replace("\\", "/")
        # If the directory is valid, the file is missing. A file with the same name elsewhere is a different image.
        if os.path.isdir(os.path.dirname(path)) if _ABSOLUTE_PATH_OR_URL.match(posix_path) else not self._all_missing:
            return path, False
        if "://" in posix_path or "?d=" in posix_path or posix_path.startswith("/data/"):
            posix_path = unquote(posix_path.replace("?d=", "").partition("?")[0])
        parts = fold_name(posix_path).split("/")
        matches = self._paths_by_name.get(parts[-1]) or self._paths_by_name.get(_UPLOAD_PREFIX.sub("", parts[-1]), [])
        ranked = sorted(((self._score_candidate(match, parts), match) for match in matches), reverse=True)
        if not ranked or (len(ranked) > 1 and ranked[0][0] == ranked[1][0]):
            return path, False
        return ranked[0][1], True

    def _match_disk_spelling(self, path: str) -> str:
        """Return `path` with the letter case and Unicode normalisation that it has on disk."""
        prefix = ""
        for part in Path(path).parts:
            if not os.path.exists(os.path.join(prefix, part)):
                if prefix not in self._directory_listings:
                    names = os.listdir(prefix) if os.path.isdir(prefix) and os.access(prefix, os.R_OK) else []
                    self._directory_listings[prefix] = {fold_name(name): name for name in names}
                if not (part := self._directory_listings[prefix].get(fold_name(part), "")):
                    return path
            prefix = os.path.join(prefix, part)
        return prefix

    def _score_candidate(self, file: str, reference_parts: list[str]) -> tuple[int, bool]:
        """Return how many trailing directories match the reference, and whether one is named as the annotation file."""
        directories = fold_name(file).split(os.sep)[-2::-1]
        are_equal = map(str.__eq__, directories, reference_parts[-2::-1], strict=False)
        return len([*takewhile(bool, are_equal)]), self._annotation_stem in directories[:2]

    @cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        try:
            files = list_files(self._root)
        except OSError:  # the images are then reported as missing
            files = []
        for file in filter(is_image_name, files):
            name = fold_name(file.rpartition("/")[2])
            for key in {name, _UPLOAD_PREFIX.sub("", name), name.rpartition(".")[0]}:
                paths[key].append(_join_path(str(self._root), file))
        return paths


def _join_path(directory: str, reference: str) -> str:
    return os.path.normpath(os.path.join(directory, reference.replace("\\", "/")))


class SidecarResolver:
    """Finds the image of a per-image annotation file: the same stem, in the same or a parallel directory."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._images_by_directory: dict[Path, dict[str, list[str]]] = {}
        self._resolvers: dict[Path, ImageResolver] = {}

    def __call__(self, file: Path, reference: str) -> str:
        """Return the image of `file`. Its stem has priority over `reference`, which is stale if both were renamed."""
        if file.parent not in self._images_by_directory:
            self._images_by_directory[file.parent] = _index_adjacent_images(file.parent)
        if matches := self._images_by_directory[file.parent].get(fold_name(file.stem)):
            name = fold_name(reference.replace("\\", "/").rpartition("/")[2])
            return next((path for path in matches if fold_name(os.path.basename(path)) == name), matches[0])
        reference = reference or f"{file.stem}.jpg"
        if file.parent not in self._resolvers:
            directories = [".", *(f"../{name}" for name in IMAGE_DIRECTORIES)]
            self._resolvers[file.parent] = ImageResolver(self._entry, file, [reference], directories)
        return self._resolvers[file.parent](reference)


def _index_adjacent_images(annotation_directory: Path) -> dict[str, list[str]]:
    """Return the image paths in `annotation_directory` and its parallel image directories, by name and by stem."""
    parts, paths = annotation_directory.parts, defaultdict(list)
    levels = [level for level, part in enumerate(parts) if _ANNOTATION_DIRECTORY.fullmatch(part)][-1:]
    parallel = [Path(*parts[:level], name, *parts[level + 1 :]) for level in levels for name in IMAGE_DIRECTORIES]
    for directory in [annotation_directory, *parallel]:
        for name in sorted(filter(is_image_name, os.listdir(directory))) if directory.is_dir() else []:
            for key in (name, name.rpartition(".")[0]):
                paths[fold_name(key)].append(str(directory / name))
    return paths
