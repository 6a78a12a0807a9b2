"""A run's report, embedded in a notebook cell."""

from html import escape
from pathlib import Path

from dirl.runs.directory import REPORT_FILE

IFRAME_HEIGHT = 720


def build_report_iframe(run_directory: Path) -> str | None:
    """Return the report as an iframe, which isolates its styles and scripts, or None if the run has no report."""
    if not (file := run_directory / REPORT_FILE).is_file():
        return None
    return (
        f'<iframe title="Report" sandbox="allow-scripts" srcdoc="{escape(file.read_text("utf-8"))}" '
        f'style="width: 100%; height: {IFRAME_HEIGHT}px; border: 0; background: white"></iframe>'
    )
