"""Progress with the remaining time: a bar in a terminal or notebook, and otherwise a periodic log line."""

import logging
import os
import time
from collections.abc import Generator, Iterable
from datetime import timedelta

from rich import progress
from rich.console import Console

DISPLAY_DELAY_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 10

log = logging.getLogger("dirl")


def is_main_process() -> bool:
    """Return whether this process is rank 0 under `torchrun`, or runs without it."""
    return os.environ.get("RANK", "0") == "0"


def track_progress[T](items: Iterable[T], title: str, total: int, start: int = 0) -> Generator[T]:
    """Yield `items` and report the progress towards `total`, of which `start` are already complete."""
    items, start_time = iter(items), time.monotonic()
    # A short task, such as one camera frame, finishes before the delay and displays nothing.
    for completed, item in enumerate(items, start + 1):
        yield item
        if completed < total and time.monotonic() - start_time >= DISPLAY_DELAY_SECONDS:
            return (yield from _display_progress(items, title, total, completed))


def _display_progress[T](items: Iterable[T], title: str, total: int, start: int) -> Generator[T]:
    console = Console(stderr=True)
    if is_main_process() and (console.is_terminal or console.is_jupyter):
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(compact=True),
            progress.TextColumn("left"),
        )
        with progress.Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress_bar:
            yield from progress_bar.track(items, total=total, completed=start, description=title)
        return
    start_time = last_log_time = time.monotonic()
    for completed, item in enumerate(items, start + 1):
        yield item
        if (now := time.monotonic()) - last_log_time >= LOG_INTERVAL_SECONDS:
            remaining = timedelta(seconds=round((now - start_time) * (total - completed) / (completed - start)))
            log.info("%s: %d/%d, %s left", title, completed, total, remaining)
            last_log_time = now
