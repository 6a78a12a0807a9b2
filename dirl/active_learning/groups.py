"""The groups and labels of a labelling page, for a classifier or a detector."""

from dirl.active_learning.cluster_selection import Candidates
from dirl.data.classes import UNKNOWN_LABEL
from dirl.data.samples import Indices
from dirl.report.labelling import LabelQuery

# A group displays one image per digit key, or fewer if the page would exceed MAX_PAGE_IMAGES.
MAX_GROUP_SIZE, MAX_PAGE_IMAGES = 9, 6000
MAX_LABEL_CHOICES = 8


def compute_max_group_size(group_count: int) -> int:
    return min(MAX_GROUP_SIZE, MAX_PAGE_IMAGES // group_count)


def list_labels(classes: list[str]) -> tuple[list[str], int]:
    """Return the selectable labels and the index of the unknown label, which may be one of `classes`."""
    unknown_index = [*map(str.casefold, classes), UNKNOWN_LABEL].index(UNKNOWN_LABEL)
    return classes + ([UNKNOWN_LABEL] if unknown_index == len(classes) else []), unknown_index


def build_query(candidates: Candidates, rows: Indices, cluster_size: int, answer: int | None = None) -> LabelQuery:
    """Return the query for `rows` of `candidates`, which must have one prediction."""
    top_labels = candidates.logits[rows.tolist()].mean(dim=0).argsort(descending=True)[:MAX_LABEL_CHOICES].tolist()
    ranked_labels = [*dict.fromkeys([int(candidates.predictions[int(rows[0])]), *top_labels])]
    return LabelQuery(rows.tolist(), ranked_labels, cluster_size, answer)
