import statistics
from pathlib import Path

import pytest
from PIL import Image

import toy
from dirl.training.trainer import Trainer

COMPARE_COMMAND = "compare", "recipes/small_images.yaml", *toy.FAST_OVERRIDES


def test_a_comparison_resumes_extends_and_reports_its_runs(cli, data, monkeypatch):
    Path("wide.yaml").write_text("extends: recipes/small_images.yaml\nname: '=wide'\nmodel: {head: rbf}\n")
    command, original_call, steps = (
        (*COMPARE_COMMAND, "wide.yaml", *data, "train.checkpoint_seconds=0"),
        Trainer.train_step,
        [],
    )

    def count_and_interrupt(self, batch):
        steps.append(None)
        if len(steps) == 10:
            raise KeyboardInterrupt
        return original_call(self, batch)

    monkeypatch.setattr(Trainer, "train_step", count_and_interrupt)
    assert cli(*command, "--methods", "dirl,mme", "--seeds", 1).exit_code == 130
    result = cli(*command, "--methods", "dirl,mme", "--seeds", 2)
    assert len(steps) == 8 * 6 + 1

    rows = toy.read_rows("runs/compare/comparison.csv")
    names = [(recipe, method) for recipe in ("small_images", "'=wide") for method in ("dirl", "mme")]
    assert [(row["recipe"], row["method"]) for row in rows] == names
    scores = [toy.fit(*data, "method=mme", f"train.seed={seed}").outcome.test for seed in (0, 1)]
    assert float(rows[1]["accuracy"]) == pytest.approx(statistics.mean(score.accuracy for score in scores))
    assert float(rows[1]["deviation"]) == pytest.approx(statistics.stdev(score.accuracy for score in scores))
    assert float(rows[1]["balanced_accuracy"]) == pytest.approx(
        statistics.mean(score.balanced_accuracy for score in scores)
    )
    assert all(f"{float(row['accuracy']):.1%}" in result.stdout for row in rows)
    assert Image.open("runs/compare/comparison.png").width > 500
    assert "train.lr was 0.008" in cli(*command, "train.lr=0.1").stderr


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--methods", "dirl,dan"], "Did you mean 'dann'"),
        (["data.test=null"], "Set data.test"),
        (["data.shots=0", "--methods", "dirl,source_target"], "needs real labels"),
        (["recipes/small_images.yaml"], "Two recipes are named"),
        (["--seeds", "0"], "--seeds"),
    ],
)
def test_an_invalid_argument_is_reported_before_any_training(cli, data, arguments, remedy):
    result = cli(*COMPARE_COMMAND, *data, *arguments)
    assert result.exit_code == 2
    assert remedy in result.stderr
    assert not Path("runs").exists()
