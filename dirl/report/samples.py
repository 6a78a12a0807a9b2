"""A sheet of augmented samples from both domains, to see whether an augmentation destroys the class."""

import numpy as np
import torch
from matplotlib.figure import Figure

from dirl.data.domains import Domains
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Indices, Pixels
from dirl.models.normalise import Greyscale
from dirl.recipe.augment import AugmentConfig
from dirl.report.figures import build_image_grid, format_caption, rasterise_figure
from dirl.transforms.source_pipeline import SourcePipeline
from dirl.transforms.views import make_strong_views, to_float_images

ROW_COUNT, VIEW_COUNT = 12, 8


def draw_sample_sheet(domains: Domains, config: AugmentConfig, pipeline: SourcePipeline) -> Pixels:
    """Return a figure with a panel for each split. Each row has an image as it was read, then strong views of it."""
    splits = {"source": domains.source, "labelled": domains.labelled, "target": domains.target}
    splits = {name: split for name, split in splits.items() if split}
    figure = Figure((6.5 * len(splits), 8), layout="constrained")
    for axes, (name, split) in zip(figure.subplots(1, len(splits), squeeze=False)[0], splits.items(), strict=True):
        rows = _sample_diverse_rows(split)
        images = torch.from_numpy(split.images.read(rows))
        labels = torch.from_numpy(split.labels[rows])
        batches = (
            pipeline.composite_images(pipeline.read_images(rows), labels)
            if name == "source"
            else to_float_images(images)
            for _ in range(VIEW_COUNT)
        )
        views = [make_strong_views(batch, config) for batch in batches]
        sheet = torch.stack([to_float_images(images), *views], dim=1).flatten(0, 1)
        axes.imshow(build_image_grid(Greyscale()(sheet) if domains.preprocessing.grey else sheet, VIEW_COUNT + 1))
        row_height = axes.get_ylim()[0] / len(rows)
        names = [format_caption(split.samples[row].label or "") for row in rows]
        axes.set_yticks((np.arange(len(rows)) + 0.5) * row_height, names, parse_math=False)
        axes.set(title=f"{name}: as read, then {VIEW_COUNT} strong views", xticks=[], frame_on=False, anchor="N")
        axes.tick_params(length=0)
    return rasterise_figure(figure)


def _sample_diverse_rows(split: SampleSet) -> Indices:
    """Return up to `ROW_COUNT` random rows of `split`, from distinct classes if it has more than one."""
    order = np.random.default_rng(0).permutation(len(split))
    first_indices = np.unique(split.labels[order], return_index=True)[1]
    rows = order[np.sort(first_indices)[:ROW_COUNT]] if len(first_indices) > 1 else order[:ROW_COUNT]
    return rows[split.labels[rows].argsort(kind="stable")]
