"""Example frames and boxes of a detector, selected from a stream of frames in bounded memory."""

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from dirl.data.samples import Indices, Pixels
from dirl.metrics.thumbnails import encode_jpeg
from dirl.report.box_crops import crop_box
from dirl.report.box_figures import LabelledBox, draw_boxes
from dirl.runs.summary import IMAGE_SIDE, STRIP_SIZE, CaptionedImage

MAX_FRAME_COUNT, FRAME_SIDE = 12, 640


class DetectedFrame(NamedTuple):
    """A frame with N boxes, including those below the score threshold."""

    path: str
    pixels: Pixels  # [H, W, 3]
    boxes: NDArray[np.floating[Any]]  # [N, 4]: (x, y, w, h) in `pixels`
    labels: Indices  # [N]
    scores: NDArray[np.floating[Any]]  # [N]; 0 for a suppressed duplicate

    @property
    def corners(self) -> NDArray[np.floating[Any]]:
        """The boxes as (x1, y1, x2, y2) [N, 4]."""
        return self.boxes.reshape(-1, 2, 2).cumsum(axis=1).reshape(-1, 4)


class ClassDetections(NamedTuple):
    box_count: int  # of the boxes that reach the threshold
    mean_score: float | None
    strongest: list[CaptionedImage]  # each list is in order of decreasing score
    weakest: list[CaptionedImage]
    below_threshold: list[CaptionedImage]


class DetectionSummary(NamedTuple):
    frame_count: int
    empty_frame_count: int  # of the frames in which no box reaches the threshold
    frames: list[CaptionedImage]
    classes: list[ClassDetections]


@dataclass
class _ClassAccumulator:
    """The best and worst boxes of one class. Each list is in order of decreasing score."""

    scores: list[float] = field(default_factory=list)
    accepted: list[tuple[float, CaptionedImage]] = field(default_factory=list)
    rejected: list[tuple[float, CaptionedImage]] = field(default_factory=list)

    def add_box(self, frame: DetectedFrame, row: int, threshold: float) -> None:
        score = float(frame.scores[row])
        if score >= threshold:
            self.scores.append(score)
            if (
                len(self.accepted) < 2 * STRIP_SIZE
                or not self.accepted[STRIP_SIZE][0] <= score <= self.accepted[STRIP_SIZE - 1][0]
            ):
                _insert_crop(self.accepted, frame, row)
                del self.accepted[STRIP_SIZE:-STRIP_SIZE]
        elif len(self.rejected) < STRIP_SIZE or score > self.rejected[-1][0]:
            _insert_crop(self.rejected, frame, row)
            del self.rejected[STRIP_SIZE:]

    def build_summary(self) -> ClassDetections:
        accepted, rejected = ([image for _, image in boxes] for boxes in (self.accepted, self.rejected))
        mean_score, middle = float(np.mean(self.scores)) if self.scores else None, len(accepted) // 2
        return ClassDetections(len(self.scores), mean_score, accepted[:middle], accepted[middle:], rejected)


def summarise_detections(frames: Iterable[DetectedFrame], classes: list[str], threshold: float) -> DetectionSummary:
    """Return evenly spaced `frames` with their boxes drawn, and each class's boxes at both ends of its scores."""
    accumulators = [_ClassAccumulator() for _ in classes]
    examples: list[CaptionedImage] = []
    frame_count, empty_frame_count, stride = 0, 0, 1
    for frame in frames:
        for row in np.flatnonzero(frame.scores > 0).tolist():
            accumulators[frame.labels[row]].add_box(frame, row, threshold)
        accepted_rows = np.flatnonzero((frame.scores > 0) & (frame.scores >= threshold))
        # The length of the stream is unknown, so the stride doubles whenever there are too many examples.
        if frame_count % stride == 0:
            examples.append(_draw_frame(frame, accepted_rows, classes))
            if len(examples) == 2 * MAX_FRAME_COUNT:
                examples, stride = examples[::2], 2 * stride
        frame_count, empty_frame_count = frame_count + 1, empty_frame_count + (not len(accepted_rows))
    indices = np.linspace(0, len(examples) - 1, min(len(examples), MAX_FRAME_COUNT)).round().astype(int)
    class_detections = [accumulator.build_summary() for accumulator in accumulators]
    return DetectionSummary(frame_count, empty_frame_count, [examples[index] for index in indices], class_detections)


def _insert_crop(boxes: list[tuple[float, CaptionedImage]], frame: DetectedFrame, row: int) -> None:
    score, crop = float(frame.scores[row]), crop_box(frame.pixels, frame.corners[row].tolist(), IMAGE_SIDE)
    image = CaptionedImage(jpeg=encode_jpeg(crop), path=frame.path, caption=f"{score:.2f}")
    insort(boxes, (score, image), key=lambda box: -box[0])


def _draw_frame(frame: DetectedFrame, rows: Indices, classes: list[str]) -> CaptionedImage:
    image = ImageOps.contain(Image.fromarray(frame.pixels), (FRAME_SIDE, FRAME_SIDE))
    corners, labels = (frame.corners * image.width / frame.pixels.shape[1]).tolist(), frame.labels.tolist()
    boxes = [LabelledBox(corners[row], labels[row], classes[labels[row]], float(frame.scores[row])) for row in rows]
    jpeg = encode_jpeg(draw_boxes(np.asarray(image), boxes))
    return CaptionedImage(
        jpeg=jpeg,
        path=frame.path,
        caption=f"{Path(frame.path).name}: {len(rows)} {'box' if len(rows) == 1 else 'boxes'}",
    )
