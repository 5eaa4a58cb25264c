"""Work that can't wait for the user's next call, in a thread that lives only while there is some."""

import math
import threading
import time
from collections.abc import Callable


class Chore:
    """`work` returns the seconds from its start to its next run, which are infinite if it needs none."""

    def __init__(self, work: Callable[[], float]) -> None:
        self._work = work
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._due = math.inf

    def run_within(self, seconds: float) -> None:
        due = time.monotonic() + seconds
        with self._changed:
            if due < self._due:
                self._due = due
                self._changed.notify()
            if self._thread is None or not self._thread.is_alive():  # no thread lives through a fork
                self._thread = threading.Thread(target=self._run, name="dedup-transforms", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        """Waits for a run that has begun."""
        with self._changed:
            thread, self._thread = self._thread, None
            self._changed.notify_all()
        if thread is not None:
            thread.join()

    def _run(self) -> None:
        due = math.inf
        while self._wait(due):
            due = time.monotonic() + self._work()

    def _wait(self, due: float) -> bool:
        """Returns whether to run again."""
        with self._changed:
            self._due = min(self._due, due)
            while self._thread is threading.current_thread():
                if self._due == math.inf:
                    self._thread = None
                elif not self._changed.wait(self._due - time.monotonic()):
                    self._due = math.inf
                    return True
            return False
