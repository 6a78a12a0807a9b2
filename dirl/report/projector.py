"""The files of TensorBoard's embedding projector."""

from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from tensorboard.plugins.projector import ProjectorConfig

from dirl.data.classes import UNKNOWN, UNKNOWN_LABEL
from dirl.errors import DirlError
from dirl.metrics.embedding_sample import Embedding, EmbeddingSample
from dirl.metrics.thumbnails import build_sprite, encode_jpeg
from dirl.storage.files import atomic_write, write_bytes
from dirl.storage.plain_text import escape_control_characters

EMBEDDINGS_DIRECTORY, CONFIG_FILE, SPRITE_FILE = "embeddings", "projector_config.pbtxt", "embeddings/sprite.jpg"


def format_snapshot_title(method: str, step: int, step_count: int, is_baseline: bool) -> str:
    """Return a title that sorts by `step`. As in the report, "before adaptation" is the `source_only` baseline."""
    if is_baseline:
        stage = "before adaptation" if method == "source_only" else "baseline"
    else:
        stage = "start" if step == 0 else "after" if step == step_count else "during"
    return f"{method}, step {step:0{len(str(step_count))}} ({stage})"


class Projector:
    """A writer of embedding snapshots. They all show `sample`, so they share one sprite sheet.

    Paths are relative, so the run can be moved. Snapshots that are already in `directory` are preserved.
    """

    def __init__(self, directory: Path, sample: EmbeddingSample, classes: list[str]) -> None:
        self.directory, self.sample, self.classes = directory, sample, classes
        self.config = ProjectorConfig()
        if (directory / CONFIG_FILE).is_file():
            try:
                text_format.Parse((directory / CONFIG_FILE).read_bytes(), self.config)
            except text_format.ParseError, UnicodeDecodeError:
                raise DirlError(f"{directory / CONFIG_FILE} is damaged. Delete it.") from None
        (directory / EMBEDDINGS_DIRECTORY).mkdir(parents=True, exist_ok=True)
        # The projector multiplies each thumbnail by its group's colour. Raising the black level keeps that visible.
        write_bytes(directory / SPRITE_FILE, encode_jpeg(85 + build_sprite(sample.thumbnails) // 3 * 2))

    def add_snapshot(self, title: str, embedding: Embedding) -> None:
        """Write `embedding`. It replaces a snapshot with the same `title`, as when a resumed run repeats a step."""
        if (entry := self._find_entry(title)) is None:
            stem = f"{EMBEDDINGS_DIRECTORY}/{len(self.config.embeddings):03}"
            entry = self.config.embeddings.add(
                tensor_name=title,
                tensor_path=f"{stem}_features.tsv",
                metadata_path=f"{stem}_metadata.tsv",
                tensor_shape=embedding.features.shape,
            )
            entry.sprite.image_path = SPRITE_FILE
            entry.sprite.single_image_dim.extend(self.sample.thumbnails.shape[1:3])
        with atomic_write(self.directory / entry.tensor_path) as temporary_file:
            np.savetxt(temporary_file, embedding.features, "%.5g", delimiter="\t")
        write_bytes(self.directory / entry.metadata_path, self._format_metadata(embedding).encode())
        write_bytes(self.directory / CONFIG_FILE, text_format.MessageToString(self.config).encode())

    def _find_entry(self, title: str) -> Any:
        return next((entry for entry in self.config.embeddings if entry.tensor_name == title), None)

    def _format_metadata(self, embedding: Embedding) -> str:
        lines = ["domain\tlabel\tprediction\tcorrect\tpath"]
        names = dict(enumerate(self.classes)) | {-1: "?", UNKNOWN: UNKNOWN_LABEL}
        for row, (label, prediction) in enumerate(zip(self.sample.labels, embedding.predictions, strict=True)):
            cells = (
                "source" if row < self.sample.source_count else "target",
                names[label],
                names[prediction],
                "?" if min(label, prediction) < 0 else "yes" if label == prediction else "no",
                self.sample.paths[row],
            )
            lines.append("\t".join(map(escape_control_characters, cells)))
        return "\n".join(lines) + "\n"
