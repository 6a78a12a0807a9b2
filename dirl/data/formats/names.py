"""Platform-independent handling of file names and class names."""

import os
import re
import unicodedata
from collections import deque
from fnmatch import fnmatchcase
from pathlib import Path

from dirl.data.formats.own_outputs import is_output_directory, is_output_file
from dirl.storage.cache import get_cache_directory

# Metadata that operating systems and tools create. Other hidden names are also skipped, but they are reported.
IGNORED_NAME = re.compile(
    r"\._.*|\.(DS_Store|git\w*|svn|dvc|cache|venv|idea|vscode|ipynb_checkpoints|thumbnails|Trash.*|dirl.*)"
    r"|__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|Thumbs\.db|desktop\.ini"
)
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".pgm", ".ppm", ".pnm", ".pbm", ".heic", ".heif", ".hif", ".avif"),
)
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts", ".3gp")
MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES


def is_image_name(name: str) -> bool:
    """Return whether `name` has the suffix of an image or a video."""
    return name.lower().endswith(MEDIA_SUFFIXES)


def clean_label(text: str) -> str | None:
    """Return `text` stripped and in NFC, or None if it is empty. macOS writes NFD, and spreadsheets keep whitespace."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode()).rstrip("\0").strip() or None


def fold_name(name: str) -> str:
    """Return `name` in NFC and lower case, to compare file names as Windows and macOS do."""
    return unicodedata.normalize("NFC", name).lower()


def list_files(
    directory: Path, skipped_paths: list[str] | None = None, output_paths: list[str] | None = None
) -> list[str]:
    """Return the sorted POSIX paths, relative to `directory`, of all files under it that are not hidden or ignored.

    Symbolic links are followed after real directories, and no directory is visited twice. Hidden names, and links to
    a directory that was already visited, are appended to `skipped_paths`. The files and subdirectories that dirl wrote
    are not listed either, and are appended to `output_paths`.
    """
    files: list[str] = []
    skipped_paths = [] if skipped_paths is None else skipped_paths
    output_paths = [] if output_paths is None else output_paths
    cache_path = os.path.realpath(get_cache_directory())
    visited = {str(parent) for parent in directory.resolve().parents}
    queue = deque([(str(directory), "")])
    while queue:
        path, prefix = queue.popleft()
        if (real_path := os.path.realpath(path)) in visited:
            skipped_paths.append(prefix)
            continue
        visited.add(real_path)
        with os.scandir(path) as iterator:
            children = {child.name: child for child in iterator}
        if prefix and (real_path == cache_path or is_output_directory(path, children)):
            output_paths.append(prefix)
            continue
        for _, child in sorted(children.items()):
            if IGNORED_NAME.fullmatch(child.name):
                continue
            is_directory = os.path.isdir(child.path) if child.is_symlink() else child.is_dir()
            if child.name.startswith("."):
                if is_directory or is_image_name(child.name):
                    skipped_paths.append(prefix + child.name)
            elif is_directory:
                enqueue = queue.append if child.is_symlink() else queue.appendleft
                enqueue((child.path, f"{prefix}{child.name}/"))
            elif child.is_symlink() or child.is_file():  # reading a pipe would block forever
                (output_paths if is_output_file(child.path) else files).append(prefix + child.name)
    return sorted(files)


def matches_pattern(file: str, pattern: str | None) -> bool:
    """Return whether the glob `pattern` matches the end of the path `file`, ignoring case. None matches any path."""
    if pattern is None:
        return True
    file, pattern = (fold_name(text).replace("\\", "/") for text in (file, pattern))
    return fnmatchcase(f"/{file}", f"*/{pattern.removeprefix('./').removeprefix('**/')}")
