import numpy as np
import pytest
import torch

import toy
from dirl.classification.early_stopping import EarlyStopping, split_source
from dirl.pseudo_labels.self_training import SelfTrainingLabeller
from dirl.training.trainer import Trainer

STAGED = "train={steps: 20, delay: 0.8, early_stopping: true}", "pseudo_labels.rounds=10", "model.pretrained=true"


@pytest.mark.parametrize(
    ("margins", "expected"),
    [
        ([0, 1, 2, 3], [False] * 4),
        ([1, 1, 2, 2, 1, 2], [False] * 5 + [True]),
        ([0, 10], [False, True]),
    ],
)
def test_it_stops_after_three_evaluations_without_improvement_or_at_a_negligible_loss(margins, expected):
    early_stopping = EarlyStopping()
    assert [early_stopping.add_evaluation(margin * torch.eye(3), torch.arange(3)) for margin in margins] == expected


def test_held_out_images_cover_every_class_and_are_not_trained_on(data):
    source = toy.load_valid_domains(*data).source
    training, held_out = split_source(source)
    assert np.bincount(held_out.labels).tolist() == [2, 2, 2]
    assert sorted(sample.frame for sample in training.samples + held_out.samples) == list(range(60))
    assert len(split_source(source.sample_balanced_subset(27))[1]) == 0


def test_the_labeller_runs_its_whole_schedule_after_the_source_stage(data, monkeypatch):
    positions = []
    monkeypatch.setattr(SelfTrainingLabeller, "label_outputs", lambda _, __, inputs: positions.append(inputs.progress))
    toy.fit(*data, *STAGED)
    assert positions == pytest.approx([0.4, 0.7])


def test_a_converged_source_stage_is_skipped_and_the_run_resumes_exactly(data, monkeypatch):
    monkeypatch.setattr("dirl.classification.early_stopping.MIN_LOSS_DECREASE", 0.5)
    settings = *data, *STAGED, "train={lr: 1e-5, checkpoint_seconds: 0}"
    steps, train_step = [], Trainer.train_step

    def record_step(trainer, batch):
        steps.append(int(trainer.step))
        if len(steps) in (12 + 8, 12 + 11):
            raise InterruptedError
        has_labels = bool((trainer.task.loss.labeller.labels >= 0).any())
        assert has_labels == (steps[-1] >= 16)
        return train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", record_step)
    uninterrupted = toy.fit(*settings)
    assert steps == [*range(8), *range(16, 20)]
    for _ in range(2):
        with pytest.raises(InterruptedError):
            toy.fit(*settings, "output=out", resume=True)
    assert toy.have_same_weights(uninterrupted, toy.fit(*settings, "output=out", resume=True))
