"""Every operation on a run, for tests on a device other than the CPU."""

from pathlib import Path

import numpy as np
import pytest

import dirl
import toy
from dirl.training.metric_accumulator import MetricAccumulator

LOG_OVERRIDE = "log={snapshots: 1, embedded: 20, report: true}"
OVERRIDES_BY_KIND = {
    "images": ["data.source=drawings", "camera.effects=preset", "baselines=source_only"],
    "frozen": ["model={pretrained: true, frozen: true}", "pseudo_labels.neighbours=3", "frozen.views=1"],
}


def run_every_command(device, steps, *overrides):
    """Train, interrupt, resume, predict, evaluate, suggest, adapt and update on `device`."""
    images, labels = toy.make_shapes(6)
    toy.save_class_directories(
        "drawings", np.concatenate([images, (images[..., :1] > 80) * np.uint8(255)], axis=3), labels
    )
    settings = *overrides, f"train={{device: {device}, steps: {steps}, checkpoint_seconds: 0}}", LOG_OVERRIDE
    add, countdown = MetricAccumulator.add_step, iter(range(steps // 2, -1, -1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MetricAccumulator, "add_step", lambda *args: add(*args) if next(countdown) else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            toy.fit(*settings, "output=out")
    result = toy.fit(*settings, "output=out", resume=True)
    assert {tensor.device.type for tensor in result.model.state_dict().values()} == {device}
    assert Path("out/report.html").is_file()

    device_run, cpu_run = (dirl.load_run("out", device=name).calibrated("test.npz") for name in (device, "cpu"))
    assert device_run.model.device.type == device
    probabilities = [
        [prediction.probabilities for prediction in run.predict("test.npz")] for run in (device_run, cpu_run)
    ]
    np.testing.assert_allclose(*probabilities, atol=1e-3)
    assert dirl.evaluate(device_run, "test.npz").scored.test.accuracy == result.outcome.test.accuracy
    dirl.suggest(device_run, 5, "to_label.csv")
    assert len(toy.read_rows("to_label.csv")) >= 5
    dirl.adapt_run("out", "target.npz", "adapted", [f"train.device={device}", f"train.steps={steps // 2}"])
    assert len(list(dirl.load_run("adapted").predict("test.npz"))) == 30
    updated = dirl.update_run("out", remove="ring", overrides=[f"train.device={device}", "train.steps=2"])
    assert updated.classes == ["across", "down"]
