"""How far a sequence of event times has come, and which of them are strays.

A time that is more than an hour plus the lateness ahead of the watermark is a *leap*: a wrong clock, or the
first record after a true gap. Only what follows tells which, so leaps move the watermark once there are more
than 100 in a row. A slow watermark costs only memory, where a fast one makes good records late.
"""

from typing import Final

import msgspec
import numpy as np

from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.core.rules.ledger import Times

HOUR: Final = 3600 * SECOND
MOST_STRAYS: Final = 100


class Watermark(msgspec.Struct):
    reached: int = NEVER
    leaps: list[int] = []
    """The last times, if they were leaps."""

    def advance(self, times: Times, lateness: int) -> Times:
        """Returns the watermark before each record, which is judged first and then moves it, and after."""
        marks = np.maximum.accumulate(np.r_[self.reached, times])
        if ((times > marks[:-1] + lateness + HOUR) & (marks[:-1] != NEVER)).any():
            marks[1:] = [self._take(time, lateness) for time in times.tolist()]
        elif (times != NEVER).any():
            self.reached, self.leaps = int(marks[-1]), []
        return marks

    def _take(self, time: int, lateness: int) -> int:
        if self.reached != NEVER and time > self.reached + lateness + HOUR:
            self.leaps.append(time)
            if len(self.leaps) > MOST_STRAYS:
                self.reached = max(self.reached, min(self.leaps))
                del self.leaps[0]
        elif time != NEVER:
            self.reached, self.leaps = max(self.reached, time), []
        return self.reached
