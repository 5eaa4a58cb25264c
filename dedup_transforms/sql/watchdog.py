"""A limit on the wait for a reply.

libpq has none, and TCP's can't see a frozen server, or a lost one behind a proxy.
"""

import contextlib
import math
import socket
import time
from collections.abc import Iterator

from dedup_transforms.chore import Chore


class Watchdog:
    """Hangs up a connection whose answer is overdue."""

    def __init__(self, descriptor: int) -> None:
        self.has_hung_up = False
        self._line = socket.socket(fileno=socket.dup(descriptor))
        self._deadline = math.inf
        self._chore = Chore(self._look)

    @contextlib.contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        """`deadline` is by the monotonic clock."""
        self._deadline = deadline
        self._chore.run_within(deadline - time.monotonic())
        try:
            yield
        finally:
            self._deadline = math.inf

    def close(self) -> None:
        self._chore.stop()
        self._line.close()

    def _look(self) -> float:
        if (left := self._deadline - time.monotonic()) > 0:
            return left
        self.has_hung_up = True
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
        return math.inf
