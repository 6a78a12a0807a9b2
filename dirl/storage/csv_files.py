"""CSV output that is safe to open in a spreadsheet."""

import codecs
import csv
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryFile

from dirl.storage.files import atomic_write

# A spreadsheet evaluates a cell that starts like a formula, unless it has a leading apostrophe.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
CHUNK_BYTES = 1 << 20


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and the streamed `rows` to `file` atomically. None becomes an empty cell.

    Excel needs a byte-order mark to read UTF-8, but it breaks many scripts, so only a non-ASCII file has one.
    """
    with TemporaryFile(dir=file.parent) as body:
        writer = csv.writer(codecs.getwriter("utf-8")(body, "surrogateescape"))
        writer.writerow(map(escape_cell, header))
        writer.writerows(map(escape_cell, row) for row in rows)
        body.seek(0)
        is_ascii = all(chunk.isascii() for chunk in iter(lambda: body.read(CHUNK_BYTES), b""))
        body.seek(0)
        with atomic_write(file) as partial_file, partial_file.open("wb") as stream:
            stream.write(b"" if is_ascii else codecs.BOM_UTF8)
            shutil.copyfileobj(body, stream)


def unescape_cell(cell: str) -> str:
    """Return `cell` without the apostrophe that `escape_cell` adds."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def escape_cell(cell: object) -> object:
    """Return `cell` with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell
