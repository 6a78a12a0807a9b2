"""A collapsed model is not delivered, and a temporary accuracy drop does not stop a run."""

from pathlib import Path

import pytest
import torch

import toy
from dirl import DirlError
from dirl.training.collapse import CollapseDetector, find_accuracy_drop
from dirl.training.metric_accumulator import DivergedError
from dirl.training.trainer import Trainer

TRAINING_OVERRIDES = "method=source_only", "train={steps: 46, lr: 0.02, batch: {source: 128}}", "output=out"


def sample_accuracies(accuracies, batch):
    """Return what batches of size `batch` would measure."""
    return (torch.rand(len(accuracies), batch) < torch.tensor(accuracies)[:, None]).float().mean(dim=1)


def list_drop_steps(accuracies, batch=40, classes=10, every=1):
    """The steps at which a run with these true accuracies would not be saved."""
    detector, steps = CollapseDetector(len(accuracies), batch, classes), []
    for step, accuracy in enumerate(sample_accuracies(accuracies, batch), start=1):
        detector.add_accuracy(accuracy)
        if step % every == 0 and detector.has_dropped(step):
            steps.append(step)
    return steps


@pytest.mark.parametrize("batch", [2, 12, 64, 512])
@pytest.mark.parametrize(("classes", "accuracy"), [(2, 0.5), (2, 0.62), (2, 0.9), (10, 0.1), (10, 0.4), (1000, 0.05)])
def test_sampling_noise_is_never_a_drop(batch, classes, accuracy):
    assert list_drop_steps([accuracy] * 3000, batch, classes, every=20) == []


def test_a_drop_is_not_saved_and_the_run_continues_if_it_recovers():
    steps = list_drop_steps([0.98] * 100 + [0.1] * 150 + [0.9] * 50)
    assert steps[0] <= 102
    assert steps == list(range(steps[0], steps[-1] + 1))
    assert 250 <= steps[-1] < 260


def test_losing_under_half_of_the_margin_over_chance_is_no_drop():
    assert list_drop_steps([0.98] * 100 + [0.7] * 300) == []
    assert find_accuracy_drop(sample_accuracies([0.98] * 100 + [0.3] * 10, 40), 40, 10).best_accuracy > 0.97


@pytest.mark.parametrize(("drop_length", "steps"), [(201, 1000), (4, 104), (501, 5000)])
def test_a_drop_is_a_collapse_when_it_lasts_or_the_run_ends_in_it(drop_length, steps):
    detector = CollapseDetector(steps, 40, 10)
    detector.load_state_dict(torch.tensor([1.0] * 100 + [0.1] * (drop_length - 2)))
    assert detector.has_dropped(98 + drop_length)
    for _ in range(min(10, steps - 98 - drop_length)):
        detector.add_accuracy(torch.tensor(0.1))
    with pytest.raises(DivergedError, match=r"collapsed after step 10\d: .* from 100% to"):
        detector.has_dropped(len(detector.state_dict()))


def force_collapse(monkeypatch, first_step):
    """From step `first_step`, the model gives every image the same class."""
    update = Trainer.train_step

    def collapsed_step(trainer, batch):
        if trainer.step >= first_step:
            for parameter in trainer.task.model.head.parameters():
                parameter.data.zero_()
        return update(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", collapsed_step)


def test_a_collapsed_run_saves_no_model_and_keeps_its_last_good_checkpoint(data, monkeypatch):
    settings = *data, *TRAINING_OVERRIDES, "train.checkpoint_seconds=0"
    with monkeypatch.context() as patch:
        force_collapse(patch, 40)
        for resume in (False, True):
            with pytest.raises(DirlError, match=r"collapsed after step 4\d.*model\.weights=.*out.checkpoint\.pt"):
                toy.fit(*settings, resume=resume)
    assert not Path("out/weights.safetensors").exists()
    assert torch.load("out/checkpoint.pt")["step"] == 40
    restarted = toy.fit(*data, "model.weights=out/checkpoint.pt", "train={steps: 1, lr: 1e-12}")
    assert restarted.outcome.test.accuracy > 0.9


def test_a_model_that_follows_heavier_labels_against_the_source_is_delivered(data):
    first = toy.fit(*data, *TRAINING_OVERRIDES)
    for seed, name in enumerate(("labelled.npz", "test.npz"), start=1):
        images, labels = toy.make_shapes(60, seed)
        toy.save_npz(name, images, (labels + 1) % 3)
    renamed = "data={target: null, shots: 0}", "data.labelled=labelled.npz"
    again = (
        *data,
        *TRAINING_OVERRIDES,
        *renamed,
        "method=source_target",
        f"model.weights={first.folder}",
        "output=again",
    )
    settings = "terms.labelled.weight=8", "train={steps: 120, pretrained_lr: 0.5, batch: {labelled: 24}}"
    assert toy.fit(*again, *settings).outcome.test.accuracy > 0.9


@pytest.mark.parametrize("labelled_classes", [1, 2, 3])
def test_heavier_labels_do_not_hide_a_constant_model(data, monkeypatch, labelled_classes):
    images, labels = toy.make_shapes(30, seed=5, real=True)
    toy.save_npz("some.npz", images[labels < labelled_classes], labels[labels < labelled_classes])
    heavier = "data.shots=0", "data.labelled=some.npz", "method=source_target", "terms.labelled.weight=2"
    force_collapse(monkeypatch, 40)
    with pytest.raises(DirlError, match="collapsed after step"):
        toy.fit(*data, *TRAINING_OVERRIDES, *heavier)


def test_a_run_that_does_not_train_on_the_source_may_forget_it(data, monkeypatch):
    force_collapse(monkeypatch, 40)
    assert toy.fit(*data, *TRAINING_OVERRIDES, "method=source_target", "terms.source.weight=0").outcome.test.count == 30


def test_clipping_bounds_the_update_and_logs_the_norm_before_it(data):
    trainer, batches = toy.start_training(*data, "train.clip_norm=0.01")
    logged = trainer.train_step(next(batches))
    gradients = [parameter.grad for parameter in trainer.task.loss.parameters() if parameter.grad is not None]
    assert float(torch.nn.utils.get_total_norm(gradients)) == pytest.approx(0.01, rel=1e-3)
    assert logged["gradient/norm"] > 0.1
