"""Resolves a table's row numbers to array rows. A pixel checksum prevents a label from moving to another image."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from dirl.data.datasets.cards import load_named_dataset
from dirl.data.formats import arrays
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.entry import Entry
from dirl.recipe.bundled import is_dataset_name


class ArrayRowResolver:
    def __init__(self, entry: Entry, table: Path) -> None:
        self._entry, self._table = entry, table
        self._rows_by_array: dict[str, dict[str, AnnotatedImage]] = {}

    def __call__(self, row_index: int, array_name: str, checksum: str) -> AnnotatedImage:
        """Return the row from `data.target` or, if it is not there, from the array `array_name`."""
        target = self._entry.target
        sample = target[row_index] if row_index < len(target) else None
        if sample and sample.row and checksum in ("", sample.row.checksum):
            return AnnotatedImage.from_sample(sample)
        if not checksum:
            raise ValueError(
                f"'{row_index}' is not a file name. "
                "Row numbers work in data.labelled, for the rows of an array in data.target."
            )
        if image := self._target_rows.get(checksum) or self._load_array_rows(array_name).get(checksum):
            return image
        raise ValueError(
            f"row {row_index} of {array_name} is not in data.target, and that array has moved or changed. "
            "Add the array that was labelled to data.target, or delete these rows."
        )

    @cached_property
    def _target_rows(self) -> dict[str, AnnotatedImage]:
        return {sample.row.checksum: AnnotatedImage.from_sample(sample) for sample in self._entry.target if sample.row}

    def _load_array_rows(self, name: str) -> dict[str, AnnotatedImage]:
        """Return the rows of the named dataset or `.npz` file `name`, by checksum."""
        if name not in self._rows_by_array:
            array_entry, images = replace(self._entry, name=str(self._table.parent / name)), []
            if is_dataset_name(name) and isinstance(dataset := load_named_dataset(name, "train"), tuple):
                images = arrays.list_arrays(name, *dataset)
            elif arrays.matches_format(array_entry) and array_entry.path.is_file():
                images = arrays.list_images(array_entry)
            self._rows_by_array[name] = {image.row.checksum: image for image in images if image.row}
        return self._rows_by_array[name]
