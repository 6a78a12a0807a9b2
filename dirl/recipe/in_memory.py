"""Images passed in Python, as an entry of a recipe. The saved recipe stores only a placeholder name for them."""

import os
from typing import Any

IN_MEMORY_PREFIX = "python:"
# A longer list of paths is treated as a list of image files, which is a single entry.
MAX_PATH_ENTRIES = 32


class InMemoryEntry(str):
    """A placeholder name such as `python:source`, whose `data` holds the arrays, list or data set."""

    data: Any

    @classmethod
    def from_data(cls, name: str, data: Any) -> InMemoryEntry:
        entry = cls(IN_MEMORY_PREFIX + name)
        entry.data = data
        return entry

    def __deepcopy__(self, memo: dict[int, Any]) -> InMemoryEntry:
        return self

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Pickle only the name: other processes have their own copy of the images."""
        return str, (str(self),)


def to_entries(key: str, value: Any) -> Any:
    """Convert the Python `value` of a key such as `data.source` to recipe entries. Paths become strings."""
    name = key.removeprefix("data.")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    quantifier = any if isinstance(value, list) else all  # a tuple may be (path, labels)
    if isinstance(value, list | tuple) and len(value) <= MAX_PATH_ENTRIES and quantifier(map(is_path, value)):
        return [to_entries(f"{name}-{number}", item) for number, item in enumerate(value, 1)]
    return InMemoryEntry.from_data(name, value)


def is_path(value: Any) -> bool:
    """Return whether `value` is a path or the name of a data set."""
    return isinstance(value, str | os.PathLike)
