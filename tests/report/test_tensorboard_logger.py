import re

import numpy as np

import toy
from dirl.report.figures import DARK_BLUE, draw_confusion_matrix


def test_a_baseline_logs_at_the_same_steps_and_snapshot_titles_sort_by_step(data):
    directory = toy.fit(*data, "train.steps=12", "log.snapshots=3", "baselines=source_only").folder / "tensorboard"
    for method in ("dirl", "source_only"):
        assert [step for step, _ in toy.read_curves(directory / method)["shift/knn_accuracy"]] == [0, 4, 8, 12]
    assert sorted(re.findall('tensor_name: "(.*)"', (directory / "dirl/projector_config.pbtxt").read_text())) == [
        "dirl, step 00 (start)",
        "dirl, step 04 (during)",
        "dirl, step 08 (during)",
        "dirl, step 12 (after)",
        "source_only, step 12 (before adaptation)",
    ]


def test_the_confusion_image_has_a_row_for_each_true_class():
    confusion = np.zeros((1000, 1000), int)
    confusion[0, 0] = confusion[700, 20] = 3
    dark_pixels = np.argwhere((draw_confusion_matrix(confusion, [*map(str, range(1000))]) == DARK_BLUE).all(axis=2))
    assert (dark_pixels - dark_pixels[0]).tolist() == [[0, 0], [700, 20]]
