"""Maps a table's columns to their roles: path, label, box coordinates and so on."""

import re
import unicodedata
from collections.abc import Mapping

from dirl.data.formats.names import is_image_name
from dirl.recipe.data import Column

_IMAGE_WORD = r"(image|img|file|photo|picture|video|source)"
# For each role, the patterns of its normalised header, in order of priority.
HEADER_PATTERNS = {
    "path": (
        *("path", "file", "filename", "filepath", "imagepath", "image"),
        rf"{_IMAGE_WORD}(s|name|file(name)?|path|ur[il])?",
    ),
    "label": (
        *("label", "class", "classname", "category", "(label|category|object)name", "labels|classes|choice|tag"),
        "(true|groundtruth|gt)(label|class)?|target|klasse|classe|clase|kategorie|categorie|categoria|etiqueta|etiquette",
        "(class|label|category|obj(ect)?)(id|index|idx|no|number)|cls",
    ),
    "frame": ("frame|page", "(frame|page)(id|index|idx|no|number)"),
    "split": ("split|subset|partition|set",),
    "array": ("array",),
    "checksum": ("checksum",),
    "unknown": ("unknown",),  # the flag that `dirl predict` writes
}
_BOX_WORD = "(bbox|box|roi|bb|rect|bndbox|boundingbox|crop|region)"
COORDINATE_PATTERNS = {
    "x": "xmin|minx|left|xleft|xtl|xstart|startx|topleftx|x1|x",
    "y": "ymin|miny|top|ytop|ytl|ystart|starty|toplefty|y1|y",
    "x2": "xmax|maxx|right|xright|xbr|xend|endx|bottomrightx|x2",
    "y2": "ymax|maxy|bottom|ybottom|ybr|yend|endy|bottomrighty|y2",
    **{role: role for role in ("x3", "y3", "x4", "y4")},
    "cx": "xcenter|xcentre|centerx|centrex|cx|xc",
    "cy": "ycenter|ycentre|centery|centrey|cy|yc",
    "w": "w|width",
    "h": "h|height",
}
# The sets of roles that define a box, in order of priority. If two corners are present, `w` and `h` are the image size.
QUADRILATERAL = ("x", "y", "x2", "y2", "x3", "y3", "x4", "y4")
BOX_LAYOUTS = (
    *(("xywh",), ("xyxy",), QUADRILATERAL),
    *(("x", "y", "x2", "y2"), ("x", "y", "w", "h"), ("cx", "cy", "w", "h"), ("objects",)),
)
BOX_ROLES = {role for layout in BOX_LAYOUTS for role in layout}
OBJECTS_COLUMN = "objects"  # Hugging Face's column of all the boxes and labels of an image
ANGLE_HEADER = "(box|bbox)?(angle|rotation|rot|theta|orientation)"
_COORDINATE_LIKE_HEADER = re.compile(
    rf"{_BOX_WORD}.*|[xy].{{0,5}}|.{{0,8}}[xy]\d?"
    r"|.*([xy](min|max|coord)|(min|max)[xy]|left|top|right|bottom|cent(er|re|roid)).*"
)
_BOX_LIKE_HEADER = re.compile(rf".*(box|{_BOX_WORD}|polygon|points|coord|segmentation|xywh|xyxy).*")
# Metadata columns that dirl and other tools write. They contain neither a class nor a box.
_IGNORED_HEADER = re.compile(
    r"|id|index|unnamed\d+|confidence|(max)?novelty|unknown|predicted|spotcheck|notes?|comments?"
    r"|(image|img)?(width|height)|annotator|annotationid|createdat|updatedat|leadtime"
)
NUMBER = re.compile(r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?|-?\.\d+", re.IGNORECASE)
NO_BOXES = "none"  # the value in `data.columns` that disables boxes


def normalise_header(cell: str) -> str:
    """Return `cell` in lower case, without accents, punctuation or a unit."""
    text = unicodedata.normalize("NFKD", re.sub(r"[(\[](px|pixels?)[)\]]|[\W_](px|norm)$", "", cell[:200].lower()))
    return re.sub(r"[\W_]", "", text)


def find_columns(header: list[str], first_row: list[str], configured: Mapping[Column, str]) -> dict[str, int]:
    """Return the column index of each present role. `first_row` is a data row; `configured` is `data.columns`."""
    names = [normalise_header(cell) for cell in header]
    columns: dict[str, int] = {
        role: names.index(normalise_header(name))
        for role, name in configured.items()
        if normalise_header(name) in names
    }
    columns |= {role: header.index(name) for role, name in configured.items() if name in header}
    # A box role that names the objects column only selects the meaning of each box's numbers.
    columns = {role: index for role, index in columns.items() if names[index] != OBJECTS_COLUMN or role == "label"}

    def assign_column(role: str, *patterns: str, candidates: list[int] | None = None) -> None:
        unassigned = [index for index in candidates or range(len(names)) if index not in columns.values()]
        matches = (index for pattern in patterns for index in unassigned if re.fullmatch(pattern, names[index]))
        if role not in columns and (column := next(matches, None)) is not None:
            columns[role] = column

    cells = first_row[: len(names)]
    if image_columns := [index for index, cell in enumerate(cells) if is_image_reference(cell)]:
        assign_column("path", *HEADER_PATTERNS["path"], ".*", candidates=image_columns)
    assign_column("path", *HEADER_PATTERNS["path"], rf"{_IMAGE_WORD}id", "id")
    if region_columns := [index for index, cell in enumerate(cells) if "original_width" in cell]:
        assign_column("label", ".*", candidates=region_columns)
    for role in [*HEADER_PATTERNS][1:]:
        assign_column(role, *HEADER_PATTERNS[role])
    if NO_BOXES in configured.values():
        return {role: index for role, index in columns.items() if role not in BOX_ROLES}

    configured_box_roles = BOX_ROLES & columns.keys()
    is_zero_based = any(re.fullmatch(f"{_BOX_WORD}?x0", name) for name in names)
    zero_based_patterns = {role: f"{role[0]}{index // 2}" for index, role in enumerate(QUADRILATERAL)}
    coordinates = COORDINATE_PATTERNS | (zero_based_patterns if is_zero_based else {})
    for role, spellings in coordinates.items():
        assign_column(role, f"{_BOX_WORD}({spellings})", *spellings.split("|"))
    for role in ("xywh", "xyxy"):
        assign_column(role, f"{_BOX_WORD}?{role}")
    if nested_columns := [index for index, cell in enumerate(cells) if not cell or cell.startswith(("{", "["))]:
        assign_column("objects", OBJECTS_COLUMN, candidates=nested_columns)
    layout = next((roles for roles in BOX_LAYOUTS if configured_box_roles <= set(roles) <= columns.keys()), ())
    if "cx" in layout and "degrees" not in columns and "radians" not in columns:
        assign_column("degrees", f"{ANGLE_HEADER}(in)?deg(rees)?")
        assign_column("radians", f"{ANGLE_HEADER}(in)?rad(ians)?")
    return {role: index for role, index in columns.items() if role not in BOX_ROLES or role in layout}


def is_image_reference(cell: str) -> bool:
    """Return whether `cell` is the path or URL of an image or video, ignoring a `#frame` suffix or a query string."""
    return is_image_name(re.sub(r"#\d+$|\?(?!d=).*", "", cell))


def find_unused_columns(header: list[str], columns: dict[str, int]) -> list[int]:
    """Return the indices of the columns that have no role and are not known metadata."""
    return [
        index
        for index, name in enumerate(header)
        if not (index in columns.values() or _IGNORED_HEADER.fullmatch(normalise_header(name)) or name.startswith("p("))
    ]


def find_box_like_columns(header: list[str], rows: list[list[str]], candidates: list[int]) -> list[str]:
    """Return the headers of the `candidates` that appear to hold a whole box or, if there are none, coordinates."""
    box_columns, coordinate_columns = [], []
    for index in candidates:
        name, cells = normalise_header(header[index]), [row[index] for row in rows if index < len(row)]
        has_four_numbers = any(len(NUMBER.findall(cell)) >= 4 for cell in cells)
        if has_four_numbers and (
            any(cell.startswith(("[", "(", "{")) for cell in cells) or _BOX_LIKE_HEADER.fullmatch(name)
        ):
            box_columns.append(header[index])
        if any(map(NUMBER.match, cells)) and _COORDINATE_LIKE_HEADER.fullmatch(name):
            coordinate_columns.append(header[index])
    return box_columns or (coordinate_columns if len(coordinate_columns) > 1 else [])
