"""The rules applied a record at a time, to keys of any hashable type."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Iterator
from heapq import heapify, heappop, heappush
from typing import Final, Generic, TypeVar

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules.rules import LATE, UNIQUE, Mark, Rules, Verdict, is_late

Key = TypeVar("Key", bound=Hashable)

_GONE: Final = (-(2**80), 0)
"""Stands in for a forgotten mark, too far back to match, until half of its key's list can be cut at once."""


class SeenSet(Generic[Key]):
    """Holds the marks of the keys that are remembered, and the floor that makes forgetting them safe.

    With `room`, it never holds more marks than that: the oldest are forgotten early, and counted in
    `evicted`. `forgotten` counts all that were forgotten.
    """

    def __init__(
        self,
        rules: Rules,
        floor: int = NEVER,
        marks: Iterable[tuple[Key, Mark]] = (),
        room: int | None = None,
    ) -> None:
        self.floor = floor
        self.forgotten = 0
        self.evicted = 0
        self._rules = rules
        self._span = rules.span
        self._room = room
        self._marks: dict[Key, list[Mark]] = {}
        for key, mark in marks:
            self._marks.setdefault(key, []).append(mark)
        for held in self._marks.values():
            held.sort()
        self._size = sum(map(len, self._marks.values()))
        # The serial number keeps the heap from comparing keys, which may be of mixed types.
        self._serial = itertools.count()
        self._deadlines = self._list_deadlines()

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[tuple[Key, Mark]]:
        return ((key, mark) for key, marks in self._marks.items() for mark in marks if mark is not _GONE)

    def judge(self, key: Key, time: int, horizon: int, digest: int = 0) -> Verdict:
        if is_late(time, horizon, self.floor):
            return LATE
        if self._deadlines and self._deadlines[0][0] <= horizon:
            self.forget(horizon)
        return self.take_in(key, time, digest)

    def take_in(self, key: Key, time: int, digest: int = 0, is_mark: bool = False) -> Verdict:
        """Judges a record that is known to have been on time, or takes back a mark."""
        before = self._marks.get(key, [])
        held = len(before)
        verdict, after = self._rules.decide(before, time, digest, True, is_mark)
        if after is not before or verdict is UNIQUE or self._rules.sliding:
            self._marks[key] = after
            self._size += len(after) - held
            heappush(self._deadlines, (time + self._span, next(self._serial), key))
            if len(self._deadlines) > 2 * self._size + 64:  # most belong to marks that were replaced
                self._deadlines = self._list_deadlines()
            while self._room is not None and self._size > self._room:
                self.evicted += self.forget(self._deadlines[0][0])
        return verdict

    def held_time(self, key: Key, time: int, digest: int = 0) -> int:
        """Ask before a record is judged. The answer means something only if it is a duplicate or conflict."""
        return self._rules.held_time(self._marks.get(key, []), time, digest)

    def remove(self, key: Key) -> None:
        """The floor stays, since the key is meant to pass again. Its deadline will find nothing to forget."""
        marks = self._marks.pop(key, [])
        self._size -= len(marks) - bisect_right(marks, _GONE)

    def forget(self, horizon: int) -> int:
        """Forgets the marks whose span the horizon has reached, and returns how many there were."""
        size = self._size
        while self._deadlines and self._deadlines[0][0] <= horizon:
            key = heappop(self._deadlines)[2]
            marks = self._marks.get(key, [])
            first, beyond = bisect_right(marks, _GONE), bisect_left(marks, (horizon - self._span + 1,))
            if beyond <= first:
                continue
            self.floor = self._rules.floor_above(marks[beyond - 1][0], self.floor)
            self._size -= beyond - first
            if beyond == len(marks):
                del self._marks[key]
            elif 2 * beyond >= len(marks):
                del marks[:beyond]
            else:
                marks[first:beyond] = [_GONE] * (beyond - first)
        self.forgotten += size - self._size
        return size - self._size

    def _list_deadlines(self) -> list[tuple[int, int, Key]]:
        deadlines = [(mark[0] + self._span, next(self._serial), key) for key, mark in self]
        heapify(deadlines)
        return deadlines
