"""The files of a self-contained run directory."""

import logging
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from dirl.data.domains import Domains, Preprocessing
from dirl.data.formats.table import write_table
from dirl.data.samples import Sample
from dirl.errors import DirlError
from dirl.metrics.accuracy import Score
from dirl.metrics.parent_comparison import ParentComparison
from dirl.metrics.verdict import Verdict
from dirl.models.weights import read_weights, serialise_with_checksum
from dirl.recipe.load import read_settings, validate_recipe
from dirl.recipe.schema import Recipe
from dirl.runs import migrations
from dirl.runs.history import History
from dirl.runs.lineage import Lineage, TrainingImages
from dirl.runs.reference import Reference
from dirl.runs.serialised_names import METADATA_KEYS, METRICS_KEYS, build_model_config
from dirl.runs.summary import Summary
from dirl.storage.files import write_bytes, write_json

# The directory's format version is in run.json. metrics.json is still at version 1, as it has only gained fields.
FORMAT, METRICS_FORMAT = 2, 1

RECIPE_FILE = "recipe.yaml"
METADATA_FILE = "run.json"
WEIGHTS_FILE = "weights.safetensors"
REFERENCE_FILE = "reference.safetensors"
LABELLED_FILE = "labelled.csv"
LINEAGE_FILE = "lineage.json"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
CHECKPOINT_FILE = "checkpoint.pt"
LOCK_FILE = ".lock"
TENSORBOARD_DIRECTORY = "tensorboard"
RESULTS_DIRECTORY = "results"
UPDATE_INPUT_DIRECTORY = "update_inputs"  # the tables that `dirl update` writes before it trains
SUMMARY_FILE = f"{RESULTS_DIRECTORY}/summary.json"

log = logging.getLogger("dirl")


class _Versioned(BaseModel):
    format: int = FORMAT


class RunMetadata(_Versioned):
    """The contents of run.json."""

    model_config = build_model_config(METADATA_KEYS)
    classes: list[str]
    preprocessing: Preprocessing
    versions: dict[str, str]
    data: str | None = None  # the fingerprint of the training data


@dataclass(frozen=True)
class MethodResult:
    """One method's result. `test` is None without `data.test`."""

    method: str
    seconds: float
    test: Score | None = None


class Metrics(_Versioned):
    """The contents of metrics.json."""

    model_config = build_model_config(METRICS_KEYS)
    format: int = METRICS_FORMAT
    method: str
    seconds: float
    test: Score | None = None
    baselines: dict[str, MethodResult] = {}
    verdict: Verdict | None = None
    comparison: ParentComparison | None = None  # with the run at `model.weights`
    test_in_target: int = 0
    notes: list[str] = []

    @property
    def method_results(self) -> list[MethodResult]:
        """The result of the run's method, followed by those of its baselines."""
        return [MethodResult(self.method, self.seconds, self.test), *self.baselines.values()]


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    def write_metadata(self, recipe: Recipe, domains: Domains) -> None:
        """Write a classifier's files that do not depend on training: those of `write_settings`, and labelled.csv."""
        training_images = TrainingImages.from_digests(
            recipe.data,
            domains.preprocessing,
            labelled=domains.real_labels.images.records["digest"],
            target=domains.target.images.records["digest"],
            source=domains.source_digests,
        )
        self.write_settings(recipe, domains.classes, training_images, domains.compute_fingerprint())
        self.write_real_labels(domains.real_labels.samples, domains.target.samples)

    def write_settings(
        self, recipe: Recipe, classes: list[str], training_images: TrainingImages, data_fingerprint: str
    ) -> None:
        """Write recipe.yaml, lineage.json and run.json."""
        write_bytes(self.path / RECIPE_FILE, serialise_recipe(recipe).encode())
        lineage = Lineage(runs=[*read_parent_lineage(recipe).runs, training_images])
        write_json(self.path / LINEAGE_FILE, lineage.model_dump(mode="json"))
        versions = {name: version(name) for name in ("dirl", "torch", "torchvision", "timm", "numpy", "pillow")}
        metadata = RunMetadata(
            classes=classes,
            preprocessing=training_images.preprocessing,
            versions={"python": platform.python_version(), **versions},
            data=data_fingerprint,
        )
        write_json(self.path / METADATA_FILE, metadata.model_dump(mode="json"))

    def write_real_labels(self, labelled: Sequence[Sample], target: Sequence[Sample]) -> None:
        """Write labelled.csv. A row number in it refers to the target array, so other arrays cannot be listed."""
        labelled_arrays, target_arrays = (
            {sample.row.digest for sample in samples if sample.row} for samples in (labelled, target)
        )
        if labelled and labelled_arrays <= target_arrays:
            write_table(self.path / LABELLED_FILE, labelled)

    def require_same_data(self, classes: list[str], data_fingerprint: str) -> None:
        """Raise `DirlError` unless this run was trained on `classes` and on the data with `data_fingerprint`."""
        metadata = self.read_metadata()
        if metadata.classes != classes or metadata.data not in (None, data_fingerprint):
            raise DirlError(
                f"The training images, labels or classes have changed since {self.path} was trained. "
                "Restore them, or train without --resume."
            )

    def write_weights(self, model: nn.Module) -> None:
        self._write_tensors(WEIGHTS_FILE, model.state_dict())

    def write_reference(self, reference: Reference) -> None:
        self._write_tensors(REFERENCE_FILE, reference.state_dict())

    def write_history(self, method: str, history: History) -> None:
        (self.path / RESULTS_DIRECTORY).mkdir(exist_ok=True)
        self._write_tensors(_get_history_file_name(method), history.state_dict())

    def write_summary(self, summary: Summary) -> None:
        (self.path / RESULTS_DIRECTORY).mkdir(exist_ok=True)
        write_bytes(self.path / SUMMARY_FILE, summary.model_dump_json().encode())

    def write_metrics(self, metrics: Metrics) -> None:
        write_json(self.path / METRICS_FILE, metrics.model_dump(mode="json", exclude_none=True))

    def is_unfinished(self) -> bool:
        """Return whether the run started and did not finish. Deleting the checkpoint is a run's last action."""
        return self.has_file(RECIPE_FILE) and (self.has_file(CHECKPOINT_FILE) or not self.has_file(METRICS_FILE))

    def has_file(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read_metadata(self) -> RunMetadata:
        return self.read_json(METADATA_FILE, RunMetadata)

    def read_metrics(self) -> Metrics:
        return self.read_json(METRICS_FILE, Metrics)

    def read_summary(self) -> Summary:
        return self.read_json(SUMMARY_FILE, Summary)

    def read_history(self, method: str) -> History:
        """Return the training history of `method`, which is empty if the directory has no file for it."""
        name = _get_history_file_name(method)
        return History.from_state_dict(read_weights(self.path / name)) if self.has_file(name) else History()

    def read_recipe(self) -> Recipe:
        file = self._require_file(RECIPE_FILE)
        settings = read_settings(file)
        try:
            return validate_recipe(settings)
        except DirlError as error:
            raise DirlError(f"{file}: {error}") from None

    def read_weights(self) -> dict[str, Tensor]:
        return read_weights(self._require_file(WEIGHTS_FILE))

    def read_reference(self) -> Reference:
        if not self.has_file(REFERENCE_FILE):
            return migrations.build_missing_reference(self.path / REFERENCE_FILE)
        try:
            return Reference.from_state_dict(read_weights(self.path / REFERENCE_FILE))
        except KeyError, TypeError, DirlError:
            raise DirlError(f"{self.path / REFERENCE_FILE} is damaged. Copy the run again.") from None

    def read_lineage(self, descendants: frozenset[Path] = frozenset()) -> Lineage:
        """Return the training images of this run and its ancestors.

        Up to 0.6.2, a run stored only its own labelled images, so its ancestors are read from their directories.
        `descendants` are the directories already visited, as a reused directory name can form a cycle.
        """
        if self.has_file(LINEAGE_FILE):
            return self.read_json(LINEAGE_FILE, Lineage)
        recipe, preprocessing = self.read_recipe(), self.read_metadata().preprocessing
        digests = np.empty(0, np.uint64)
        if self.has_file(REFERENCE_FILE):
            digests = self.read_reference().labelled_digests.numpy().astype(np.uint64)
        elif self.has_file(LABELLED_FILE):
            digests = migrations.compute_labelled_digests(self.path / LABELLED_FILE, recipe.data, preprocessing)
        if recipe.model.weights and not Path(recipe.model.weights).exists():
            log.warning(
                "%s started from %s, which is missing. Labels that those weights were trained on may be scored.",
                self.path,
                recipe.model.weights,
            )
        ancestors = read_parent_lineage(recipe, descendants | {self.path.resolve()}).runs
        return Lineage(runs=[*ancestors, TrainingImages.from_digests(recipe.data, preprocessing, labelled=digests)])

    def read_json[Record: BaseModel](self, name: str, schema: type[Record]) -> Record:
        file = self._require_file(name)
        try:
            if (stored_format := _Versioned.model_validate_json(file.read_bytes()).format) > FORMAT:
                raise DirlError(f"{file} has format {stored_format}, and this dirl reads up to {FORMAT}. Upgrade dirl.")
            return schema.model_validate_json(file.read_bytes())
        except ValidationError as error:
            raise DirlError(f"{file} is damaged ({error.errors()[0]['msg']}). Copy the run again.") from None

    def _require_file(self, name: str) -> Path:
        if not self.has_file(name):
            resume_hint = ", or finish this run with --resume" if self.has_file(CHECKPOINT_FILE) else ""
            raise DirlError(f"{self.path / name} is missing. Specify the directory of a finished run{resume_hint}.")
        return self.path / name

    def _write_tensors(self, name: str, tensors: dict[str, Any]) -> None:
        state = {key: tensor.cpu().contiguous().clone() for key, tensor in tensors.items()}
        write_bytes(self.path / name, serialise_with_checksum(state))


def read_parent_lineage(recipe: Recipe, descendants: frozenset[Path] = frozenset()) -> Lineage:
    """Return the lineage of the run whose directory, weights or checkpoint is `model.weights`, or an empty one."""
    if recipe.model.weights is None:
        return Lineage()
    path = Path(recipe.model.weights).resolve()
    parent = RunDirectory(path.parent if path.name in (WEIGHTS_FILE, CHECKPOINT_FILE) else path)
    if parent.path in descendants or not (parent.has_file(METADATA_FILE) and parent.has_file(RECIPE_FILE)):
        return Lineage()
    return parent.read_lineage(descendants)


def _get_history_file_name(method: str) -> str:
    return f"{RESULTS_DIRECTORY}/{method}.safetensors"


def serialise_recipe(recipe: Recipe) -> str:
    settings = recipe.model_dump(mode="json", exclude={"output"})
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=False)
