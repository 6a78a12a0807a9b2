"""Prediction with a finished classifier."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from dirl.classification.boxes import expand_boxes
from dirl.classification.predictions import Prediction, write_prediction_table
from dirl.data.domains import Preprocessing
from dirl.data.formats.memory import WithoutLabels, is_empty
from dirl.data.image_store import ImageStore
from dirl.data.role import Role
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Indices, Sample
from dirl.data.stream import encode_known_labels, list_input_samples, restore_input_order, stream_samples
from dirl.errors import DirlError
from dirl.inference.feature_cache import BackboneFeatureCache
from dirl.inference.mixed_precision import predict_store
from dirl.inference.novelty import MAX_NOVELTY
from dirl.inference.outputs import Outputs, compute_batch_size, infer_pooled
from dirl.metrics.calibration import fit_temperature
from dirl.models.classifier import Classifier
from dirl.ops.devices import uses_bf16
from dirl.recipe.in_memory import is_path
from dirl.recipe.schema import Recipe
from dirl.report.inline import build_report_iframe
from dirl.runs.directory import RunDirectory
from dirl.runs.reference import Reference
from dirl.storage.files import check_output_file

MIN_CALIBRATION_IMAGES = 10
DATA_ROLE, CALIBRATION_ROLE = Role("DATA"), Role("--calibrate", requires_labels=True)
PREDICTION_ROLE = DATA_ROLE._replace(every_frame=True)

log = logging.getLogger("dirl")


@dataclass(frozen=True)
class Run:
    """A trained classifier with its preprocessing and novelty reference, as `load_run` returns it."""

    folder: Path
    recipe: Recipe
    classes: list[str]
    preprocessing: Preprocessing
    model: Classifier  # in evaluation mode
    reference: Reference
    temperature: float = 1.0  # divides the logits
    bf16: bool = False  # whether to predict in bf16; low-margin rows are recomputed in fp32
    skip_bad: bool = False  # skip unreadable images in every call
    max_novelty: float = MAX_NOVELTY  # an image above it is predicted unknown

    def predict(self, data: Any, skip_bad: bool = False, boxes: Any = None) -> Iterator[Prediction]:
        """Return an iterator of predictions for `data`. Images are decoded lazily, with the training preprocessing.

        `data` is a path in any form that `data.test` takes, an RGB array, tensor or PIL image, a batch or list of
        those, or a torch `Dataset`. `boxes` are (x, y, w, h) in pixels: one list per image, or a single list
        for a single image.

        >>> run = dirl.load_run("runs/photos")
        >>> for prediction in run.predict("new_photos"):
        ...     print(prediction.path, prediction.label, prediction.confidence, prediction.unknown)
        >>> left, right = run.predict(frame, boxes=[(0, 40, 200, 200), (320, 40, 200, 200)])
        """
        if not isinstance(skip_bad, bool | int):
            raise DirlError(f"skip_bad is a {type(skip_bad).__name__}. Pass boxes by keyword: boxes=[(x, y, w, h)].")
        samples = self._list_unlabelled_samples(data, skip_bad)
        return self._predict_samples(samples if boxes is None else expand_boxes(samples, boxes), skip_bad)

    def write_predictions(
        self,
        data: Any,
        out: str | Path,
        probabilities: bool = False,
        skip_bad: bool = False,
        overwrite: bool = False,
        overlay: str | Path | None = None,
    ) -> None:
        """Write the predictions for `data` to the CSV file `out`. `probabilities` adds one column per class."""
        if overlay is not None:
            raise DirlError(f"--overlay draws a detector's boxes, and {self.folder} is a classifier. Remove it.")
        if Path(out).suffix.lower() == ".json":
            raise DirlError(
                f"--out: COCO is for a detector's boxes, and {self.folder} is a classifier. Use a .csv file."
            )
        check_output_file(Path(out), overwrite)
        samples = self._list_unlabelled_samples(data, skip_bad)
        write_prediction_table(
            Path(out),
            self._predict_samples(samples, skip_bad),
            has_boxes=any(sample.box for sample in samples),
            probability_classes=self.classes if probabilities else (),
            max_novelty=self.max_novelty,
        )

    def calibrated(self, data: Any, skip_bad: bool = False) -> Run:
        """Return a copy with its temperature fitted to the held-out labelled images `data`. Labels do not change."""
        samples = self.list_samples(data, skip_bad, CALIBRATION_ROLE)
        logits, labels, lineage = [], [], RunDirectory(self.folder).read_lineage()
        for batch in self.read_batches(samples, encode_known_labels(CALIBRATION_ROLE, samples, self.classes), skip_bad):
            overlap = lineage.find_overlap(batch, self.recipe.data, self.preprocessing)
            is_usable = (batch.labels >= 0) & ~overlap.labelled
            logits.append(self.compute_outputs(batch.images).logits[torch.from_numpy(is_usable)])
            labels += batch.labels[is_usable].tolist()
        if len(labels) < MIN_CALIBRATION_IMAGES:
            raise DirlError(
                f"--calibrate: {data if is_path(data) else 'the data'} has {len(labels)} labelled images that the run "
                f"did not train on. Pass at least {MIN_CALIBRATION_IMAGES}."
            )
        temperature = fit_temperature(torch.cat(logits), torch.tensor(labels))
        log.info("Temperature %.2f, from %s labelled images.", temperature, f"{len(labels):,}")
        return replace(self, temperature=temperature)

    def list_samples(self, data: Any, skip_bad: bool = False, role: Role = DATA_ROLE) -> list[Sample]:
        """Return the samples of `data` without decoding them. `role` names `data` in error messages."""
        return list_input_samples(role, data, self.recipe.data, skip_bad or self.skip_bad, self.classes)

    def read_batches(
        self, samples: list[Sample], labels: Indices | None = None, skip_bad: bool = False
    ) -> Iterator[SampleSet]:
        """Return an iterator of batches of `samples`, decoded with the training preprocessing."""
        config = self.recipe.data
        batch_size = compute_batch_size(config.image_size, self.model.device)
        return stream_samples(samples, labels, config, self.preprocessing, batch_size, skip_bad or self.skip_bad)

    def compute_outputs(self, images: ImageStore) -> Outputs:
        """Return the model's outputs for the decoded `images`."""
        return predict_store(self.model, images, self.reference.novelty, self.bf16, self.max_novelty)

    def compute_cached_outputs(self, images: ImageStore) -> Outputs:
        """Like `compute_outputs`, but use a frozen backbone's feature cache, which holds the training images."""
        if not self.recipe.model.frozen:
            return self.compute_outputs(images)
        bf16 = uses_bf16(self.recipe.train.precision, self.model.device)
        feature_cache = BackboneFeatureCache(self.model, self.recipe.model, images.size, bf16)
        return infer_pooled(self.model, feature_cache(images)).cpu()

    def _repr_html_(self) -> str | None:
        return build_report_iframe(self.folder)

    def _list_unlabelled_samples(self, data: Any, skip_bad: bool) -> list[Sample]:
        if is_path(data):
            return self.list_samples(data, skip_bad, PREDICTION_ROLE)
        # Empty input is valid: a detector may return no crops for a frame.
        return [] if is_empty(data) else self.list_samples(WithoutLabels(data), skip_bad, PREDICTION_ROLE)

    def _predict_samples(self, samples: list[Sample], skip_bad: bool) -> Iterator[Prediction]:
        return restore_input_order(samples, self._predict_in_decode_order(samples, skip_bad))

    def _predict_in_decode_order(self, samples: list[Sample], skip_bad: bool) -> Iterator[tuple[Sample, Prediction]]:
        for batch in self.read_batches(samples, skip_bad=skip_bad):
            outputs = self.compute_outputs(batch.images)
            probabilities = (outputs.logits / self.temperature).softmax(dim=1).tolist()
            novelties = self.reference.novelty(outputs).tolist()
            labels = outputs.logits.argmax(dim=1).tolist()
            for sample, label, novelty, row in zip(batch.samples, labels, novelties, probabilities, strict=True):
                prediction = Prediction(
                    path=sample.path,
                    label=self.classes[label],
                    confidence=row[label],
                    box=sample.box,
                    novelty=None if math.isnan(novelty) else novelty,
                    probabilities=tuple(row),
                    max_novelty=self.max_novelty,
                )
                yield sample, prediction
