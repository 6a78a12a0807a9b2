"""The calibration and validation data of an int8 model, and its comparison with the fp32 model."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dirl.classification.predictor import Run
from dirl.data.role import Role
from dirl.data.samples import Indices, Pixels
from dirl.data.stream import encode_known_labels
from dirl.deployment.onnx_session import OnnxOutputs
from dirl.errors import DirlError
from dirl.inference.novelty import MAX_NOVELTY
from dirl.runs.directory import RunDirectory

IMAGES_ROLE = Role("--images")
MIN_IMAGES, MAX_CALIBRATION_IMAGES, MAX_VALIDATION_IMAGES = 30, 96, 1000
MAX_ACCURACY_LOSS, MIN_AGREEMENT = 0.01, 0.95

log = logging.getLogger("dirl")


class Int8Data(NamedTuple):
    calibration: Pixels
    validation: Pixels
    labels: Indices  # of the validation images; negative without a known class, or if the label was trained on


@dataclass(frozen=True)
class Int8Evaluation:
    """A comparison of the int8 and fp32 models, on real images that were not used for calibration."""

    count: int  # of validation images
    same_label: float  # the fraction of images on which the predicted labels agree
    same_unknown: float  # the fraction on which the unknown decisions agree
    loss: float  # fp32 accuracy minus int8 accuracy
    labelled: bool  # whether `loss` is measured on labels, rather than estimated from the fp32 probabilities
    fp32_milliseconds: float
    int8_milliseconds: float

    @classmethod
    def from_outputs(
        cls, fp32: OnnxOutputs, int8: OnnxOutputs, labels: Indices, max_novelty: float = MAX_NOVELTY
    ) -> Int8Evaluation:
        """Compare the outputs `fp32` and `int8`. `labels` [N] are used if more than half of them are known classes."""
        fp32_predictions, int8_predictions = fp32.probabilities.argmax(axis=1), int8.probabilities.argmax(axis=1)
        has_label = labels >= 0
        if labelled := bool(2 * has_label.sum() > len(labels)):
            losses = ((fp32_predictions == labels).astype(float) - (int8_predictions == labels))[has_label]
        else:
            rows = np.arange(len(labels))
            losses = fp32.probabilities[rows, fp32_predictions] - fp32.probabilities[rows, int8_predictions]
        return cls(
            count=len(labels),
            same_label=float((fp32_predictions == int8_predictions).mean()),
            same_unknown=float(((fp32.novelty > max_novelty) == (int8.novelty > max_novelty)).mean()),
            loss=float(losses.mean()),
            labelled=labelled,
            fp32_milliseconds=fp32.milliseconds,
            int8_milliseconds=int8.milliseconds,
        )

    @property
    def passed(self) -> bool:
        return self.loss <= MAX_ACCURACY_LOSS and min(self.same_label, self.same_unknown) >= MIN_AGREEMENT

    def __str__(self) -> str:
        change = f"{'loses' if self.loss >= 0 else 'gains'} {abs(100 * self.loss):.1f} points of accuracy"
        basis = "measured on their labels" if self.labelled else "estimated from the fp32 probabilities"
        return (
            f"On {self.count:,} real images not used for calibration, int8 agrees with fp32 on "
            f"{self.same_label:.1%} of labels and {self.same_unknown:.1%} of unknown decisions. It {change}, {basis}. "
            f"Latency per image on this machine is {self.int8_milliseconds:.3g} ms, against "
            f"{self.fp32_milliseconds:.3g} ms: {self.fp32_milliseconds / self.int8_milliseconds:.1f} times as fast."
        )


class Int8AccuracyError(DirlError):
    """The int8 model exceeds MAX_ACCURACY_LOSS or falls below MIN_AGREEMENT."""

    def __init__(self, evaluation: Int8Evaluation) -> None:
        super().__init__(
            f"The int8 model differs too much from fp32, so it is not written. {evaluation} Export without --int8."
        )
        self.evaluation = evaluation


def load_int8_data(run: Run, data: Any) -> Int8Data:
    """Return disjoint calibration and validation sets from `data` or, if it is None, from the real images of `run`."""
    run_entries = run.recipe.data.target or run.recipe.data.labelled
    if data is None and not run_entries:
        raise DirlError("--int8 is calibrated on real images, and the run had none. Pass some as --images.")
    try:
        samples = run.list_samples(run_entries if data is None else data, skip_bad=data is None, role=IMAGES_ROLE)
    except DirlError as error:
        if data is not None:
            raise
        reason = str(error).replace(IMAGES_ROLE.name, "data.target")
        raise DirlError(f"--int8 needs the run's real images, or others as --images. {reason}") from None
    labels = np.full(len(samples), -1) if data is None else encode_known_labels(IMAGES_ROLE, samples, run.classes)
    rows = np.sort(np.random.default_rng(0).permutation(len(samples))[: MAX_CALIBRATION_IMAGES + MAX_VALIDATION_IMAGES])
    batches = list(run.read_batches([samples[row] for row in rows], labels[rows], skip_bad=True))
    if (image_count := sum(map(len, batches))) < MIN_IMAGES:
        raise DirlError(f"--int8 needs {MIN_IMAGES} real images or more, and has {image_count}. Pass more as --images.")
    images = np.concatenate([batch.images.read() for batch in batches])
    image_labels = np.concatenate([batch.labels for batch in batches])
    if (has_label := image_labels >= 0).any():
        lineage = RunDirectory(run.folder).read_lineage()
        overlaps = [lineage.find_overlap(batch, run.recipe.data, run.preprocessing) for batch in batches]
        is_trained = has_label & np.concatenate([overlap.labelled for overlap in overlaps])
        image_labels[is_trained] = -1
        if is_trained.any():
            log.warning(
                "--images: %s labels are not scored, because the run or an ancestor trained on them.",
                f"{is_trained.sum():,}",
            )
    calibration_count = min(MAX_CALIBRATION_IMAGES, image_count // 3)
    calibration_rows, validation_rows = np.split(np.random.default_rng(0).permutation(image_count), [calibration_count])
    return Int8Data(images[calibration_rows], images[validation_rows], image_labels[validation_rows])
