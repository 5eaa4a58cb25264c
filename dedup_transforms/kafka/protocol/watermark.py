"""How far each partition's records have come. The watermark is the slowest partition's time.

A watermark that is slow costs only memory, so a partition has reached a time only when both of these hold:

- Eleven valid records in a row are at or after it. So ten stray timestamps move nothing, and a true gap in
  the traffic is crossed. For a step of a few minutes, as many again may lie among them that are behind
  already, or old retries could stall it.
- So is a third of its *window*: the records of the last ten seconds, or in a backlog the last 131,072. So
  producers with a wrong clock move nothing, however they come, while they are not the bulk.

A partition is *idle* once its broker has confirmed, for ten seconds, that there is nothing more to read. It
then holds nothing back. Its last few records will get no more witnesses, so they are believed if they are
near the others.
"""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.kafka.protocol.position import Place, Position

MOST_STRAYS: Final = 10
IDLE_AFTER: Final = 10 * SECOND
WAKING: Final = 5 * SECOND
"""For so long a partition that was idle keeps its time, while other readers find whether theirs still are."""
_LONGEST_ROW: Final = 2 * (MOST_STRAYS + 1)
_WINDOW: Final = 131_072
_SAMPLES: Final = 32
_NEAR: Final = 600 * SECOND
_FAR_BEHIND: Final = 3600 * SECOND
_IN_FLIGHT: Final = SECOND
"""How long before its arrival a record may have been stamped, when the clock stands in for records."""

Times = NDArray[np.int64]


class _Slice(NamedTuple):
    """Some records of a window, as a few times with how many records each is the lowest of."""

    read_at: int
    times: Times
    weights: Times
    size: int

    @classmethod
    def of(cls, times: Times, read_at: int) -> "_Slice":
        firsts = np.arange(0, len(times), -(-len(times) // _SAMPLES))
        return cls(read_at, np.sort(times)[firsts], np.diff(firsts, append=len(times)), len(times))


@dataclass
class PartitionTime:
    lateness: int
    time: int = NEVER
    _witnessed: int = NEVER
    _recent: list[int] = field(default_factory=list)
    """The times of the last records, with which a row may start."""
    _window: deque[_Slice] = field(default_factory=deque)
    _size: int = 0
    _read_at: int = NEVER
    _caught_up: tuple[int, int] | None = None
    """The clock at the first and the last of the confirmations since anything was behind."""

    @property
    def is_idle(self) -> bool:
        return self._caught_up is not None and self._caught_up[1] - self._caught_up[0] >= IDLE_AFTER

    @property
    def unwitnessed(self) -> list[int]:
        return self._recent[-MOST_STRAYS:]

    def clock_time(self) -> int:
        """For times that are Kafka's timestamps, by which an idle partition stands at the clock."""
        return self._caught_up[1] - _IN_FLIGHT if self._caught_up and self.is_idle else self.time

    def observe(self, times: Times, unread: int, now: int) -> None:
        """Takes in the times of the next valid records, after which `unread` offsets are left."""
        if not len(times):
            return
        recent = np.concatenate([np.array(self._recent, np.int64), times])
        self._recent, self._read_at, self._caught_up = recent[-_LONGEST_ROW:].tolist(), now, None
        reached = max(self._witnessed, self.time)
        near = np.flatnonzero((recent > reached) & (recent <= min(reached + _NEAR, now)))
        is_close = near[MOST_STRAYS:] - near[:-MOST_STRAYS] < _LONGEST_ROW
        in_a_row = int(_lowest_of_rows(recent).max(initial=NEVER))
        among_old_ones = int(_lowest_of_rows(recent[near]).max(initial=NEVER, where=is_close))
        self._witnessed = max(reached, min(in_a_row, now), among_old_ones)
        # A flood of records that are long late must not make the rest look like strays.
        if len(counted := times[times + self.lateness + _FAR_BEHIND >= self.time]):
            self._window.append(_Slice.of(counted, now))
            self._size += len(counted)
        self._follow_bulk(unread, now)

    def confirm(self, is_caught_up: bool, asked_at: int) -> None:
        """Takes in a broker's answer. No answer counts as not caught up."""
        since, last = self._caught_up or (asked_at, asked_at)
        if not 0 <= asked_at - last <= IDLE_AFTER:  # the clock has jumped, or nobody was looking
            since = asked_at
        self._caught_up = (since, asked_at) if is_caught_up else None
        if is_caught_up and self._window:
            self._follow_bulk(0, asked_at)

    def believe_latest(self, known: int) -> None:
        latest = self.unwitnessed
        for at in range(len(latest)):
            if (time := min(latest[at:])) <= min(max(known, self.time) + _NEAR, self._read_at):
                self.time = max(self.time, time)

    def _follow_bulk(self, unread: int, now: int) -> None:
        window = self._window
        while window and (
            self._size - window[0].size >= _WINDOW or (not unread and now - window[0].read_at >= IDLE_AFTER)
        ):
            self._size -= window.popleft().size
        needed = max(min(self._size + unread, _WINDOW) // 3, MOST_STRAYS) + 1
        if self._size >= _LONGEST_ROW:
            times = np.concatenate([part.times for part in window])
            order = np.argsort(-times)
            counts = np.concatenate([part.weights for part in window])[order].cumsum()
            bulk = times[order][counts >= needed][:1].tolist()
        else:
            bulk = sorted(self._recent, reverse=True)[needed - 1 : needed]
        self.time = max(self.time, min(*bulk, self._witnessed) if bulk else NEVER)


def believe_idle(partitions: Collection[PartitionTime]) -> None:
    for own in partitions:
        if own.is_idle and own.unwitnessed:
            known = max(other.time for other in partitions)
            firsts = (time for other in partitions for time in other.unwitnessed)
            own.believe_latest(min(firsts) if known == NEVER else known)


def awake(position: Position) -> Position:
    """A partition that was idle before a start may have a backlog now."""
    return {partition: replace(place, is_idle=False) for partition, place in position.items()}


def slowest(places: Iterable[Place], follows_clock: bool) -> int:
    """When all are idle, it is the fastest. With `follows_clock`, an idle one's time is the clock's."""
    everyone = list(places)
    holds = [place.time for place in everyone if follows_clock or not place.is_idle]
    return min(holds) if holds else max((place.time for place in everyone), default=NEVER)


def _lowest_of_rows(times: Times) -> Times:
    """Of each row of one more than `MOST_STRAYS`."""
    count = max(len(times) - MOST_STRAYS, 0)
    lowest: Times = np.minimum.reduce([times[at : at + count] for at in range(MOST_STRAYS + 1)])
    return lowest
