"""Prediction with a finished detector, on files, video and arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from dirl.classification.predictions import Prediction, write_prediction_table
from dirl.classification.predictor import DATA_ROLE, PREDICTION_ROLE
from dirl.data.decoding.preprocessing import Preprocessing
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.memory import WithoutLabels, is_empty
from dirl.data.role import Role
from dirl.data.samples import Box
from dirl.data.stream import list_input_images, log_and_raise
from dirl.data.validation.decode_report import DecodeReporter
from dirl.data.validation.report import ValidationReport
from dirl.detection.frames import Frame, decode_frames
from dirl.detection.network import Detections, Detector
from dirl.detection.output_files import FrameResult, check_overlay_directory, write_coco, write_overlays
from dirl.detection.scoring import find_visible_boxes
from dirl.errors import DirlError
from dirl.metrics.average_precision import ScoredBoxes
from dirl.ops.exact_fp32 import use_exact_fp32
from dirl.recipe.in_memory import is_path
from dirl.recipe.schema import Recipe
from dirl.report.inline import build_report_iframe
from dirl.storage.files import check_output_file
from dirl.transforms.views import to_float_images

# Each frame is already a batch of crops, which saturates a CPU.
CPU_BATCH_SIZE, ACCELERATOR_BATCH_SIZE = 1, 16


class FrameOutputs(NamedTuple):
    """The N boxes of one frame, by descending score, including those below the threshold."""

    frame: Frame
    detected: ScoredBoxes  # in the original frame's pixels
    probabilities: NDArray[np.float32]  # [N, K + 1]; the last is the background's
    features: NDArray[np.float32]  # [N, D]


@dataclass(frozen=True)
class DetectorRun:
    """A trained detector with its preprocessing, as `load_run` returns it."""

    folder: Path
    recipe: Recipe
    classes: list[str]
    preprocessing: Preprocessing
    model: Detector  # in evaluation mode
    threshold: float  # the minimum score of a predicted box
    bf16: bool = False
    skip_bad: bool = False  # skip unreadable frames in every call

    def predict(self, data: Any, skip_bad: bool = False, boxes: None = None) -> Iterator[Prediction]:
        """Return an iterator with a prediction for each box in the frames of `data`, which are decoded lazily.

        `data` is a path in any form that `data.target` takes, an RGB array, tensor or PIL image, a batch or list of
        those, or a torch `Dataset`.

        >>> for prediction in dirl.load_run("runs/detection").predict(frame):
        ...     print(prediction.label, prediction.confidence, prediction.box)
        """
        if boxes is not None or not isinstance(skip_bad, bool | int):
            raise DirlError(f"boxes: {self.folder} is a detector, which finds its own boxes. Pass only the frames.")
        return (prediction for result in self.predict_frames(data, skip_bad) for prediction in result.predictions)

    def predict_frames(self, data: Any, skip_bad: bool = False) -> Iterator[FrameResult]:
        """Like `predict`, but with one result for each frame, including the frames that have no box."""
        images = self._list_unlabelled_frames(data, skip_bad)
        return map(self._apply_threshold, self.compute_outputs(self.read_frames(images, skip_bad)))

    def write_predictions(
        self,
        data: Any,
        out: str | Path,
        probabilities: bool = False,
        skip_bad: bool = False,
        overwrite: bool = False,
        overlay: str | Path | None = None,
    ) -> None:
        """Write the boxes in the frames of `data` to `out`: COCO if it ends with .json, and otherwise CSV.

        `probabilities` adds one column per class to a CSV. The directory `overlay` receives each frame with its boxes.
        """
        is_coco = Path(out).suffix.lower() == ".json"
        if is_coco and probabilities:
            raise DirlError("--probabilities: COCO has no field for them. Remove it, or write a .csv file.")
        if overlay is not None:
            check_overlay_directory(Path(overlay), overwrite)
        check_output_file(Path(out), overwrite)
        results = [*self.predict_frames(data, skip_bad)]
        if is_coco:
            write_coco(Path(out), self._measure_frames(results), self.classes)
        else:
            predictions = (prediction for result in results for prediction in result.predictions)
            columns = self.classes if probabilities else ()
            write_prediction_table(Path(out), predictions, True, columns, flag_without_novelty="false")
        if overlay is not None:
            write_overlays(Path(overlay), self._measure_frames(results), self.classes, self._decode_whole_frames)

    def calibrated(self, data: Any, skip_bad: bool = False) -> NoReturn:
        raise DirlError(
            f"--calibrate: {self.folder} is a detector, whose scores have no temperature. "
            "Choose a --threshold from the table that dirl eval prints."
        )

    def list_frames(self, data: Any, skip_bad: bool = False, role: Role = DATA_ROLE) -> list[AnnotatedImage]:
        """Return the frames of `data` with their annotations, without decoding them."""
        return list_input_images(role, data, self.recipe.data, skip_bad or self.skip_bad, self.classes)

    def read_frames(self, images: Sequence[AnnotatedImage], skip_bad: bool = False) -> Iterator[Frame]:
        """Yield `images` at the detector's input size. Bad frames are reported after the last one."""
        scale, report = self.preprocessing.target_scale, ValidationReport()
        reporter = DecodeReporter(DATA_ROLE, scale, report)
        yield from decode_frames(images, self.recipe.data, self.model.frame_size, scale, reporter)
        reporter.report_for_inference(skip_bad or self.skip_bad)
        log_and_raise(report, skip_bad or self.skip_bad)

    def compute_outputs(self, frames: Iterable[Frame]) -> Iterator[FrameOutputs]:
        """Run the detector on `frames`, in batches."""
        device = self.model.device
        for batch in batched(frames, CPU_BATCH_SIZE if device.type == "cpu" else ACCELERATOR_BATCH_SIZE, strict=False):
            pixels = torch.from_numpy(np.stack([frame.pixels for frame in batch])).to(device)
            with torch.inference_mode(), use_exact_fp32(device):
                detections = Detections(*(tensor.cpu() for tensor in self.model(to_float_images(pixels), self.bf16)))
            for index, frame in enumerate(batch):
                rows, detected = find_visible_boxes(detections, index, frame.letterbox)
                probabilities, features = (tensor[index].float().numpy()[rows] for tensor in detections[3:])
                yield FrameOutputs(frame, detected, probabilities, features)

    def _repr_html_(self) -> str | None:
        return build_report_iframe(self.folder)

    def _list_unlabelled_frames(self, data: Any, skip_bad: bool) -> list[AnnotatedImage]:
        if is_path(data):
            return self.list_frames(data, skip_bad, PREDICTION_ROLE)
        return [] if is_empty(data) else self.list_frames(WithoutLabels(data), skip_bad, PREDICTION_ROLE)

    def _apply_threshold(self, outputs: FrameOutputs) -> FrameResult:
        image, region = outputs.frame.image, outputs.frame.letterbox.region
        predictions = [
            Prediction(image.path, self.classes[label], score, Box(*box), None, tuple(probabilities[:-1]))
            for box, label, score, probabilities in zip(
                *(array.tolist() for array in (*outputs.detected, outputs.probabilities)), strict=True
            )
            if score >= self.threshold
        ]
        return FrameResult(image, predictions, (round(region.x + region.w), round(region.y + region.h)))

    def _measure_frames(self, results: list[FrameResult]) -> list[FrameResult]:
        """Return `results` with the size of each whole frame, which `data.target_region` hides from the detector."""
        if not self.recipe.data.target_region:
            return results
        frames = self._decode_whole_frames([result.image for result in results], (1, 1))
        sizes = ((round(frame.letterbox.region.w), round(frame.letterbox.region.h)) for frame in frames)
        return [result._replace(size=size) for result, size in zip(results, sizes, strict=True)]

    def _decode_whole_frames(self, images: Sequence[AnnotatedImage], size: tuple[int, int]) -> Iterator[Frame]:
        """Decode `images` again, at `size`. Their problems were reported the first time."""
        config, scale = self.recipe.data.model_copy(update={"target_region": None}), self.preprocessing.target_scale
        return decode_frames(images, config, size, scale, DecodeReporter(DATA_ROLE, scale, ValidationReport()))
