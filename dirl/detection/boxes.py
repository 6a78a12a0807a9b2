"""Box geometry with fixed shapes and elementary operators, for CUDA graphs and ONNX. A box is (x1, y1, x2, y2)."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample

EPSILON = 1e-6
# The rounds of `suppress_duplicates`. It equals greedy suppression for chains of up to this many overlapping boxes.
SUPPRESSION_ROUNDS = 4


def compute_sizes(boxes: Tensor) -> Tensor:
    """Return the widths and heights [..., 2] of `boxes` [..., 4]."""
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)


def compute_centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_areas(boxes: Tensor) -> Tensor:
    sizes = compute_sizes(boxes)
    return sizes[..., 0] * sizes[..., 1]


def make_boxes(centres: Tensor, sizes: Tensor) -> Tensor:
    """Return the boxes [..., 4] with `centres` [..., 2] and `sizes` [..., 2] or [..., 1]."""
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1)


def make_squares(boxes: Tensor, factor: float = 1.0) -> Tensor:
    """Return concentric squares whose side is `factor` times the longer side of `boxes`, or of one pixel."""
    return make_boxes(compute_centres(boxes), factor * compute_sizes(boxes).amax(dim=-1, keepdim=True).clamp(min=1))


def scale_boxes(boxes: Tensor, x_factor: float, y_factor: float) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([x1 * x_factor, y1 * y_factor, x2 * x_factor, y2 * y_factor], dim=-1)


def clip_boxes(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Clip `boxes` to an image of `size` (height, width)."""
    return torch.stack([edge.clamp(0, size[1 - index % 2]) for index, edge in enumerate(boxes.unbind(-1))], dim=-1)


def intersect_boxes(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersections of `first` and `second`, which broadcast. An empty one has area 0."""
    return torch.cat([first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:])], dim=-1)


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection over union of `first` and `second` [..., 4], which broadcast."""
    intersection = compute_areas(intersect_boxes(first, second))
    return intersection / (compute_areas(first) + compute_areas(second) - intersection).clamp(min=EPSILON)


def compute_coverage(covering: Tensor, covered: Tensor) -> Tensor:
    """Return the fraction of each `covered` box that lies inside its `covering` box. They broadcast."""
    return compute_areas(intersect_boxes(covering, covered)) / compute_areas(covered).clamp(min=EPSILON)


def compute_pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU [..., M, N] of `first` [..., M, 4] with `second` [..., N, 4]."""
    return compute_iou(first.unsqueeze(-2), second.unsqueeze(-3))


def suppress_duplicates(is_duplicate: Tensor) -> Tensor:
    """Return 1 for each box [B, N] that non-maximum suppression keeps, and 0 for the others.

    The boxes are sorted by descending score, and `is_duplicate` [B, N, N] says whether box i would suppress box j.
    This is Cluster-NMS (Zheng et al., 2020): each round lets only the boxes that are still kept suppress others.
    """
    ranks = torch.arange(is_duplicate.shape[1], device=is_duplicate.device)
    suppresses = (is_duplicate & (ranks[:, None] < ranks)).float()
    is_kept = 1 - suppresses.amax(dim=1)
    for _ in range(SUPPRESSION_ROUNDS - 1):
        is_kept = 1 - (suppresses * is_kept[..., None]).amax(dim=1)
    return is_kept


def select_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return the rows `indices` [B, N] of `values` [B, M, C], as [B, N, C]."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def make_cell_centres(size: tuple[int, int], device: torch.device) -> Tensor:
    """Return the centres (x, y) [height, width, 2] of the cells of a grid of `size`, between 0 and 1."""
    y, x = ((torch.arange(count, device=device) + 0.5) / count for count in size)
    return torch.stack([x.expand(*size), y[:, None].expand(*size)], dim=-1)


def normalise_boxes(boxes: Tensor, windows: Tensor) -> Tensor:
    """Return `boxes` in coordinates in which their `windows` span from 0 to 1. They broadcast."""
    origins, sizes = windows[..., :2], compute_sizes(windows)
    return torch.cat([(boxes[..., :2] - origins) / sizes, (boxes[..., 2:] - origins) / sizes], dim=-1)


def denormalise_boxes(boxes: Tensor, windows: Tensor) -> Tensor:
    """Invert `normalise_boxes`."""
    origins, sizes = windows[..., :2], compute_sizes(windows)
    return torch.cat([origins + boxes[..., :2] * sizes, origins + boxes[..., 2:] * sizes], dim=-1)


def crop_windows(images: Tensor, windows: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the crops [B · N, C, *size] at `windows` [B, N, 4], in pixels of `images` [B, C, H, W].

    Each pixel is the mean of 2 × 2 bilinear samples, against aliasing. Outside the image, its edge is repeated.
    """
    height, width = 2 * size[0], 2 * size[1]
    windows = scale_boxes(windows, 2 / images.shape[3], 2 / images.shape[2])[:, :, None, None] - 1
    grid = windows[..., :2] + make_cell_centres((height, width), images.device) * compute_sizes(windows)
    crops = avg_pool2d(grid_sample(images, grid.flatten(1, 2), padding_mode="border", align_corners=False), 2)
    return crops.unflatten(2, (-1, size[0])).transpose(1, 2).flatten(0, 1)
