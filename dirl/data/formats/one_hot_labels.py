"""Tables with a column of 0 and 1 for each class, such as Roboflow's multi-label classification CSV."""

from itertools import chain, islice
from pathlib import Path

from dirl.data.formats.columns import find_unused_columns, is_image_reference
from dirl.data.formats.entry import Entry
from dirl.data.formats.table_header import Table, get_cell
from dirl.errors import format_examples

ROBOFLOW_CLASS_FILE = "_classes.csv"
ROBOFLOW_UNLABELLED_COLUMN = "Unlabeled"
_FLAGS = {"0": False, "1": True, "0.0": False, "1.0": True, "false": False, "true": True}
PROBED_ROW_COUNT = 100


def find_class_columns(file: Path, table: Table) -> tuple[Table, list[int]]:
    """Return `table`, with its rows still unread, and the indices of its class columns if it has one for each class."""
    is_roboflow = file.name == ROBOFLOW_CLASS_FILE  # then even a column named `label` or `left` is a class
    indices = [index for index, name in enumerate(table.header) if name and index != table.columns["path"]]
    if not is_roboflow and (table.columns.keys() != {"path"} or len(indices) < 2):
        return table, []
    top_rows = list(islice(table.rows, PROBED_ROW_COUNT))
    image_rows = [cells for _, cells in top_rows if any(map(is_image_reference, cells))]
    # A column with a few other values is still a class, so that reading it reports those values.
    class_indices = [
        index
        for index in indices
        if 2 * sum(get_cell(cells, index).lower() in _FLAGS for cells in image_rows) > len(image_rows)
    ]
    is_one_hot = is_roboflow or class_indices == indices
    return table._replace(rows=chain(top_rows, table.rows)), class_indices if is_one_hot else []


def collapse_class_columns(entry: Entry, file: Path, table: Table, indices: list[int]) -> Table:
    """Return a table of paths and labels. An image with no class, or with several, has no label."""
    rows, multi_label_paths, unlabelled_count = [], [], 0
    for line_number, cells in table.rows:
        path, flags = get_cell(cells, table.columns["path"]), [get_cell(cells, index).lower() for index in indices]
        if cells == table.header or not (is_image_reference(path) or _FLAGS.keys() >= set(flags)):  # as in a total
            continue
        if not _FLAGS.keys() >= set(flags):
            entry.report.problems.append(f"{file}, line {line_number}: a class column is not 0 or 1. Correct it.")
            continue
        labels = [table.header[index] for index, flag in zip(indices, flags, strict=True) if _FLAGS[flag]]
        labels = [label for label in labels if label != ROBOFLOW_UNLABELLED_COLUMN]
        if len(labels) > 1:
            multi_label_paths.append(path)
        unlabelled_count += not labels
        if len(labels) == 1 or not entry.role.requires_labels:
            rows.append((line_number, [path, labels[0] if len(labels) == 1 else ""]))
    if file.name != ROBOFLOW_CLASS_FILE:
        names = format_examples([table.header[index] for index in indices], 6)
        entry.add_note(f"the columns of {file} hold 0 or 1, so each is read as a class: {names}.")
    if unused := [index for index in find_unused_columns(table.header, table.columns) if index not in indices]:
        names = format_examples([table.header[index] for index in unused], 10)
        entry.add_note(f"these columns of {file} do not hold 0 or 1, and are not used: {names}.")
    if multi_label_paths:
        entry.add_note(
            f"{len(multi_label_paths):,} images of {file} have several classes, and dirl predicts one, "
            f"so their labels are left out: {format_examples(multi_label_paths)}."
        )
    if unlabelled_count and entry.role.requires_labels:
        entry.parse_log.skipped_counts["images with no class"] += unlabelled_count
    return Table(["path", "label"], {"path": 0, "label": 1}, iter(rows), table.grid)
