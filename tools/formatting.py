"""Text formats of benchmark results."""

import statistics
from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as a Markdown table. The first row is the header."""
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def format_percentages(fractions: Sequence[float]) -> str:
    """Return the mean of `fractions` as a percentage, followed by the value at each seed: "75.0 (70.0, 80.0)"."""
    if not fractions:
        return "not run"
    per_seed = ", ".join(f"{100 * fraction:.1f}" for fraction in fractions)
    return f"{100 * statistics.mean(fractions):.1f} ({per_seed})"
