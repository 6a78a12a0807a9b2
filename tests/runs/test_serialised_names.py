"""The keys of the files in a run directory. A change to any list here requires a migration."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dirl import DirlError
from dirl.metrics.accuracy import OpenSetScore, Score
from dirl.metrics.embedding_sample import Embedding
from dirl.metrics.verdict import Flag, Verdict
from dirl.runs.directory import MethodResult, Metrics, RunDirectory
from dirl.runs.history import History
from dirl.runs.holdout import HOLDOUT_FILE, Holdout
from dirl.runs.reference import Reference

STORED_RUN = RunDirectory(Path(__file__).parent / "run_0_6_2")
OUTPUT_RUN = RunDirectory(Path())
SCORE = Score(0.9, 0.8, 10, OpenSetScore(0.7, 0.6, 0.5, 0.4, 0.3, 2))
SCORE_KEYS = "accuracy balanced_accuracy count open_set"
OPEN_SET_KEYS = "accuracy known_accuracy unknown_accuracy harmonic_mean auroc unknown_count"


def assert_keys(mapping, expected):
    assert sorted(mapping) == sorted(expected.split())


def read_json(path):
    return json.loads(Path(path).read_bytes())


def test_metadata_keys():
    metadata = STORED_RUN.read_metadata().model_dump(mode="json")
    assert_keys(metadata, "format classes preprocessing versions data")
    assert_keys(metadata["preprocessing"], "grey source_range target_range depth levels")
    assert metadata == read_json(STORED_RUN.path / "run.json")


def test_metrics_keys():
    verdict = Verdict("headline", [Flag("weak", "finding", "remedy", ["a"])], "accuracy", 0.9, (0.8, 1.0))
    baselines = {"dann": MethodResult("dann", 1, SCORE)}
    metrics = Metrics(method="dirl", seconds=1, test=SCORE, baselines=baselines, verdict=verdict)
    OUTPUT_RUN.write_metrics(metrics)
    stored = read_json("metrics.json")
    assert_keys(stored, "format method seconds test baselines verdict test_in_target notes")
    assert_keys(stored["test"], SCORE_KEYS)
    assert_keys(stored["test"]["open_set"], OPEN_SET_KEYS)
    assert_keys(stored["baselines"]["dann"], "method seconds test")
    assert_keys(stored["verdict"], "headline flags accuracy estimate range unchecked")
    assert_keys(stored["verdict"]["flags"][0], "name finding remedy classes")
    assert OUTPUT_RUN.read_metrics() == metrics


def test_summary_keys():
    OUTPUT_RUN.write_summary(STORED_RUN.read_summary().model_copy(update={"spot_check": SCORE}))
    stored = read_json("results/summary.json")
    assert_keys(stored, "diagnostics test spot_check classes unknown confused novel probe")
    assert_keys(
        stored["diagnostics"],
        "given sure unknown prior source_accuracy steadiness source_steadiness polarity by_neighbours",
    )
    assert_keys(stored["spot_check"], f"{SCORE_KEYS} known_accuracy")
    assert_keys(stored["spot_check"]["open_set"], OPEN_SET_KEYS)
    assert_keys(stored["classes"][0], "render count confidence surest least_sure mistakes error_count rejected_count")
    assert_keys(stored["classes"][0]["render"], "jpeg path caption")
    assert OUTPUT_RUN.read_summary().model_copy(update={"spot_check": None}) == STORED_RUN.read_summary()


def test_embedding_sample_keys(run):
    assert_keys(read_json(run / "results/summary.json")["probe"], "sprite paths labels source_count")


def test_holdout_keys():
    holdout = Holdout(skipped=[1], spot_check={2: "a"})
    assert HOLDOUT_FILE == "results/set_aside.json"
    assert json.loads(holdout.model_dump_json()) == {"skipped": [1], "spot_check": {"2": "a"}}


def test_reference_keys():
    OUTPUT_RUN.write_reference(STORED_RUN.read_reference())
    stored = load_file("reference.safetensors")
    assert_keys(
        stored,
        "whitening centres prototypes radius outlier_scale exemplars exemplar_novelty "
        "source_features source_labels source_predictions source_thumbnails labelled_digests kept_pooled",
    )
    assert stored.pop("outlier_scale").numel() == 0
    torch.testing.assert_close(stored, load_file(STORED_RUN.path / "reference.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize("change", [{"extra": torch.empty(0)}, {"source_labels": None}])
def test_a_reference_with_an_unknown_or_missing_key_is_rejected(change):
    state = Reference.create_empty().state_dict() | change
    save_file({key: tensor.clone() for key, tensor in state.items() if tensor is not None}, "reference.safetensors")
    with pytest.raises(DirlError, match="is damaged"):
        OUTPUT_RUN.read_reference()


def test_history_keys():
    embedding = Embedding(np.ones((2, 3), np.float32), np.arange(2))
    OUTPUT_RUN.write_history("dirl", History({"loss/total": [(1, 0.5)]}, {"first": embedding, "last": embedding}))
    assert_keys(
        load_file("results/dirl.safetensors"),
        "curves/loss/total features/first predictions/first features/last predictions/last",
    )
    history = OUTPUT_RUN.read_history("dirl")
    assert history.curves == {"loss/total": [(1, 0.5)]}
    np.testing.assert_equal(history.embeddings, {"first": embedding, "last": embedding})
