"""Training curves as SVG polylines, each with a description of its expected shape."""

from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from dirl.runs.history import Curves

WIDTH, HEIGHT = 400, 150
MIN_LOSS_RANGE = 0.01
# The title and guidance of each chart, by tag patterns. A tag belongs to the first chart that matches it. The kinds of
# loss differ in magnitude, so each has its own axis.
CHARTS = {
    "loss/*classification": ("Classification losses", "Expected: they decrease and stay low."),
    "loss/*_encoder loss/*_discriminator": (
        "Adversarial losses",
        "Expected: they plateau. The encoder and the discriminator oppose each other, so neither need decrease.",
    ),
    "loss/*": ("Other losses", "Expected: they decrease."),
    "discriminator_accuracy/*": (
        "Discriminator accuracy",
        "Expected: it approaches 0.5, which is chance. Near 1, real and simulated images are still separable.",
    ),
    "pseudo_labels/*": (
        "Pseudo-labels",
        "Expected: the accepted fraction ends high, unless there are many unknown samples. It measures confidence, "
        "not accuracy.",
    ),
    "accuracy/source_views": (
        "Accuracy on simulated views",
        "Expected: it ends above 0.9. If it is far lower, the run is too short, or an augmentation hides the class.",
    ),
}


class Chart(NamedTuple):
    title: str
    guidance: str
    lines: dict[str, str]  # each polyline's `points` attribute, by name
    low: float
    high: float
    last_step: int


def build_charts(curves: Curves) -> list[Chart]:
    """Return a chart for each entry of `CHARTS` that has data in `curves`."""
    charts, remaining = [], {tag: curve for tag, curve in curves.items() if tag != "loss/total"}
    for patterns, (title, guidance) in CHARTS.items():
        tags = [tag for tag in remaining if any(fnmatchcase(tag, pattern) for pattern in patterns.split())]
        lines = {tag.partition("/")[2]: remaining.pop(tag) for tag in tags}
        if lines:
            steps, values = np.concatenate([np.array(curve) for curve in lines.values()]).T
            # An accuracy or a fraction is shown against its whole range.
            low, high = min(0, values.min()), max(MIN_LOSS_RANGE if patterns.startswith("loss/") else 1, values.max())
            x_scale, y_scale = WIDTH / steps.max(), HEIGHT / (high - low)
            points = {
                name.replace("_", " "): " ".join(f"{x * x_scale:.1f},{(high - y) * y_scale:.1f}" for x, y in curve)
                for name, curve in lines.items()
            }
            charts.append(Chart(title, guidance, points, low, high, int(steps.max())))
    return charts
