"""Defer SIGINT and SIGTERM until the run is saved."""

import signal
import threading
from types import FrameType
from typing import Any, Self

DEFERRED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class DeferredSignals:
    """A context in which a signal only sets `signal_number`. On exit, it is raised again for the previous handler."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            handled = [number for number in DEFERRED_SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self._previous_handlers = {number: signal.signal(number, self._record_signal) for number in handled}
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        if self.signal_number and error_type is None:
            signal.raise_signal(self.signal_number)
            # The previous handler returned, but the run is not finished.
            raise KeyboardInterrupt

    def _record_signal(self, signal_number: int, _: FrameType | None) -> None:
        # A second Ctrl-C is deferred too: torchrun forwards the signal that the terminal has already sent.
        self.signal_number = signal_number
