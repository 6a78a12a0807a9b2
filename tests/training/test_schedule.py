import pytest
import torch

from dirl.recipe.training import TrainConfig
from dirl.training.schedule import compute_learning_rate_factor


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.1, 1, 1, 1, 1]),
        ("cosine", [0.1, 0.5, 0.273, 0.074, 0]),
        ("trapezoid", [0.1, 1, 1, 0.5, 0]),
    ],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, expected):
    factors = compute_learning_rate_factor(
        torch.tensor([0, 100, 130, 165, 200]), TrainConfig(steps=200, schedule=schedule)
    )
    assert factors.tolist() == pytest.approx(expected, abs=1e-3)
