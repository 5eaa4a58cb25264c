"""Ctrl-C is how a live stream usually ends, so it closes the input and lets the run finish."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Final

from dedup_transforms.formats.streams import stop_standard_input

_WAKE_SECONDS: Final = 0.25


@contextmanager
def ending_on_signal(is_live: bool) -> Iterator[list[int]]:
    """Yields a list of the signals that have come. A second one ends the process at once."""
    received: list[int] = []
    if not is_live:
        yield received
        return

    def close_input(number: int, _: Any) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)
        stop_standard_input()

    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            restore.callback(signal.signal, number, signal.signal(number, close_input))
        # Python handles a signal that lands just before a read only when that read is interrupted or returns.
        if hasattr(signal, "setitimer"):
            restore.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, lambda *_: None))
            signal.setitimer(signal.ITIMER_REAL, _WAKE_SECONDS, _WAKE_SECONDS)
            restore.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        yield received
