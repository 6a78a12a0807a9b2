import pytest
import torch

import toy
from dirl.classification import labeller_inputs
from dirl.classification.hard_classes import HardClassWeights
from dirl.pseudo_labels.self_training import SelfTrainingLabeller


def iterate_label_tables(*overrides):
    """The labeller's labels at each step, and the target rows that the step drew."""
    trainer, batches = toy.start_training(*overrides, "train.steps=8")
    for batch in batches:
        yield trainer.task.loss.labeller.labels.clone(), batch.unlabelled_rows
        trainer.train_step(batch)


def test_a_new_network_labels_nothing_at_first_and_a_trained_one_labels_at_once(data):
    assert [bool((labels >= 0).any()) for labels, _ in iterate_label_tables(*data)] == [False] * 4 + [True] * 4
    assert all(
        (labels >= 0).any() for labels, _ in iterate_label_tables(*data, f"model.weights={toy.fit(*data).folder}")
    )


def test_a_large_target_is_labelled_and_drawn_a_fresh_part_at_a_time(data, monkeypatch):
    monkeypatch.setattr(labeller_inputs, "MIN_ROUND_IMAGES", 1)
    tables = list(iterate_label_tables(*data, "data.shots=0", "pseudo_labels.threshold=0"))[4:]
    assert all((labels >= 0).sum() == 2 * 8 and (labels[rows] >= 0).all() for labels, rows in tables)
    assert not (tables[0][0] >= 0).equal(tables[2][0] >= 0)


def test_a_common_class_is_drawn_less_often_and_a_rare_one_no_more_than_an_average_one(data, monkeypatch):
    predictions = torch.tensor([0] * 32 + [1] * 12 + [2])
    monkeypatch.setattr(SelfTrainingLabeller, "refine_probabilities", lambda *_: torch.eye(3)[predictions])
    trainer, batches = toy.start_training(*data, "data.shots=0", "train.focus=0")
    list(batches)
    labeller = trainer.task.loss.labeller
    weights = torch.stack([labeller.sampling_weights[labeller.labels == label].mean() for label in range(3)])
    assert (weights / weights[1]).tolist() == pytest.approx([(15 / 32) ** 0.5, 1, 1])


@pytest.mark.parametrize("unknown_count", [15, 45])
def test_unknown_samples_count_as_no_class_and_are_drawn_only_if_there_is_nothing_else(
    data, monkeypatch, unknown_count
):
    probabilities = torch.eye(3)[torch.arange(45) % 3] * (torch.arange(45) >= unknown_count)[:, None]
    monkeypatch.setattr(SelfTrainingLabeller, "refine_probabilities", lambda *_: probabilities)
    trainer, batches = toy.start_training(*data, "data.shots=0", "train.focus=0")
    rows, labeller = list(batches)[-1].unlabelled_rows, trainer.task.loss.labeller
    assert labeller.class_proportions.tolist() == pytest.approx([1 / 3] * 3)
    assert (labeller.labels[rows] >= 0).tolist() == [unknown_count < 45] * 8
    assert labeller.offsets.isfinite().all()


def test_hard_class_weights_are_proportional_to_the_squared_errors():
    class_weights = HardClassWeights(3, 0.75)
    class_weights.add_errors(
        torch.tensor([[1, 0, 0], [0.2, 0.8, 0], [0.4, 0, 0.6]]).repeat(50, 1).log(), torch.arange(150) % 3
    )
    class_weights.start_round()
    assert class_weights.class_proportions.tolist() == pytest.approx(
        [0.25 / 3 + 0.75 * fraction for fraction in (0, 0.2, 0.8)], abs=1e-3
    )


@pytest.mark.parametrize(("method", "even"), [("fixmatch", False), ("source_only", True), ("dann", True)])
def test_only_a_method_that_labels_in_rounds_draws_the_classes_unevenly(data, method, even):
    trainer, batches = toy.start_training(*data, f"method={method}")
    for batch in batches:
        trainer.train_step(batch)
    assert (len(trainer.task.loss.hard_class_weights.class_proportions.unique()) == 1) == even
