"""TensorBoard logging for the training of one method."""

import math
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from dirl.data.samples import Indices
from dirl.metrics.accuracy import compute_score
from dirl.metrics.shift import Shift
from dirl.report.figures import build_image_grid, draw_confusion_matrix
from dirl.storage.plain_text import escape_control_characters

CHANCE_ACCURACY = 0.5
MAX_LOGGED_VIEWS = 32


class TensorBoardLogger:
    def __init__(self, directory: Path, classes: list[str], start_step: int = 0) -> None:
        """Existing events in `directory` from `start_step` onwards are purged."""
        self.writer = SummaryWriter(str(directory), purge_step=start_step if any(directory.glob("events.*")) else None)
        self.classes = classes
        self.has_custom_layout = False

    def log_scalars(self, values: Mapping[str, Tensor], step: int) -> None:
        """Log `values` by tag. A vector is logged as one scalar for each class."""
        for tag, value in values.items():
            if value.ndim:
                self._log_per_class(tag, dict(enumerate(value.tolist())), step)
            elif not math.isnan(value):
                self.writer.add_scalar(tag, float(value), step)
        if any(tag.startswith("discriminator_accuracy/") for tag in values):
            self.writer.add_scalar("discriminator_accuracy/chance", CHANCE_ACCURACY, step)
            if not self.has_custom_layout:
                chart = ["Multiline", ["discriminator_accuracy/.*"]]
                self.writer.add_custom_scalars({"Discriminators": {"accuracy against chance": chart}})
                self.has_custom_layout = True

    def log_views(self, views: Mapping[str, Tensor]) -> None:
        for name, images in views.items():
            if len(images):
                self.writer.add_image(
                    f"views/{name}", build_image_grid(images[:MAX_LOGGED_VIEWS], 8), 0, dataformats="HWC"
                )

    def log_shift(self, shift: Shift, is_labelled: bool, step: int) -> None:
        group = "shift" if is_labelled else "shift_by_prediction"
        for name, value in shift.measures.items():
            self.writer.add_scalar(f"{group}/{name}", value, step)
        self._log_per_class(f"{group}_class_distance", shift.class_distances, step)

    def log_test_results(self, confusion: Indices, step: int) -> None:
        score = compute_score(confusion)
        self.writer.add_scalar("accuracy/test", score.accuracy, step)
        self.writer.add_scalar("accuracy/test_balanced", score.balanced_accuracy, step)
        self.writer.add_image("confusion/test", draw_confusion_matrix(confusion, self.classes), step, dataformats="HWC")

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()

    def _log_per_class(self, group: str, values: Mapping[int, float], step: int) -> None:
        for label, value in values.items():
            self.writer.add_scalar(f"{group}/{escape_control_characters(self.classes[label])}", value, step)
