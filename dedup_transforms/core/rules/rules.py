"""The rules: which output a valid record leaves by. One with a time below the horizon is late.

A key that is remembered has *marks*: the times of the arrivals that still matter, each with the digest of
the payload that was emitted. A mark at time `e` is kept until the horizon (the watermark less the allowed
lateness) reaches `e + span`.

- With no lifetime, a key has one mark, at the latest time of its on-time records, and the span is one
  microsecond. Any record of the key matches it.
- With a lifetime `D`, the span is `D`, and a record at `t` matches the marks with `|t - e| < D`.

Either way, a record that a mark would have matched has `t < e + span`. So forgetting a mark is safe as long
as all times below `e + span` are late from then on. That bound is the *floor*: forgetting raises it, and
nothing lowers it.
"""

import enum
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any, Final, Literal

from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.micros import NEVER, DurationLike, read_duration, show_duration

DEFAULT_SHARDS: Final = 8
MAX_SHARDS: Final = 4096
BUCKET: Final = 1_800_000_000
"""Half an hour. A time within it must fit in 31 bits."""

Expiry = Literal["fixed", "sliding"]
Mark = tuple[int, int]
"""A time and a payload's digest."""


class Verdict(enum.IntEnum):
    UNIQUE = 0
    DUPLICATES = 1
    LATE = 2
    CONFLICTS = 3
    INVALID = 4
    SUPERSEDED = 5
    """Only where the latest version is kept. UNIQUE then stands for latest."""

    @property
    def output(self) -> str:
        return self.name.lower()


# Looking a member up on the enum costs as much as the rest of a judgement.
UNIQUE: Final = Verdict.UNIQUE
DUPLICATES: Final = Verdict.DUPLICATES
LATE: Final = Verdict.LATE
CONFLICTS: Final = Verdict.CONFLICTS
SUPERSEDED: Final = Verdict.SUPERSEDED

KEEP_FIRST_VERDICTS: Final = tuple(verdict for verdict in Verdict if verdict is not SUPERSEDED)


def is_late(time: Any, horizon: Any, floor: int) -> Any:
    """For one time or an array of them, by one horizon or by one each."""
    return (time < horizon) | (time < floor)


@dataclass(frozen=True)
class Rules:
    """The settings of the rules, with durations in microseconds."""

    lateness: int = 0
    lifetime: int | None = None
    sliding: bool = False
    max_keys: int | None = None
    compares: bool = False
    bucket: int = 0
    """Where keys are kept by time, the span of a bucket; otherwise 0. See `by_time`."""
    keeps_latest: bool = False

    @classmethod
    def from_settings(
        cls,
        allowed_lateness: DurationLike | None = None,
        lifetime: DurationLike | None = None,
        expiry: str = "fixed",
        max_keys: int | None = None,
        compares: bool = False,
    ) -> "Rules":
        lateness = 0 if allowed_lateness is None else read_duration(allowed_lateness, "allowed_lateness")
        span = None if lifetime is None else read_duration(lifetime, "lifetime")
        if span == 0:
            raise SettingError("$lifetime must be above zero; leave it out to have each key emitted once")
        if expiry not in ("fixed", "sliding"):
            raise SettingError('$expiry must be "fixed" or "sliding", not $value', value=brief(expiry))
        if expiry == "sliding" and span is None:
            raise SettingError('$expiry="sliding" renews a lifetime: give a $lifetime too')
        if max_keys is not None:
            check_count(max_keys, "max_keys")
        return cls(lateness, span, expiry == "sliding", max_keys, compares)

    def by_time(self, bucket: int = BUCKET) -> "Rules":
        """Under which a record matches only those of its exact time, as with the shortest lifetime."""
        return replace(self, lifetime=1, bucket=bucket)

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        """Those that a record can get."""
        return tuple(Verdict) if self.keeps_latest else KEEP_FIRST_VERDICTS

    @property
    def span(self) -> int:
        return self.lifetime or 1

    @property
    def is_default(self) -> bool:
        """No lifetime, cap or comparison."""
        return self.lifetime is None and self.max_keys is None and not self.compares

    def outlasts(self, time: Any, floor: int) -> Any:
        """Whether a mark at this time, or at each of an array of them, can match a record at the floor."""
        return time + self.span > floor

    def floor_for_seeds(self, since: int) -> int:
        """The floor where all earlier records from this time on are known."""
        return since if self.lifetime is None or self.bucket else since + self.lifetime

    def floor_above(self, forgotten: int, floor: int) -> int:
        """The floor once a mark at this time has been forgotten."""
        deadline = forgotten + (self.lifetime or 1)
        return deadline if deadline > floor else floor

    def expire(self, marks: list[Mark], horizon: int, floor: int) -> int:
        """Takes from a key's marks those whose span the horizon has reached, and returns the new floor."""
        while marks and marks[0][0] + (self.lifetime or 1) <= horizon:
            floor = self.floor_above(marks.pop(0)[0], floor)
        return floor

    def horizon(self, watermark: int) -> int:
        return max(watermark - self.lateness, NEVER)

    def describe(self) -> dict[str, str]:
        """The settings that give stored marks their meaning. The lateness and the cap may change freely."""
        return {
            "lifetime": "None" if self.lifetime is None or self.bucket else show_duration(self.lifetime),
            "expiry": "sliding" if self.sliding else "fixed",
        }

    def decide(
        self, marks: list[Mark], time: int, digest: int, in_place: bool = False, is_mark: bool = False
    ) -> tuple[Verdict, list[Mark]]:
        """Judges an on-time record by its key's marks, which are sorted, and returns the marks to keep.

        They are the very same list if nothing changed. `in_place` lets it add a mark to that list, which
        spares a copy of a hot key's marks. A mark that is taken back already has the emitted digest.
        """
        if not marks:
            return UNIQUE, [(time, digest)]
        if self.lifetime is None:
            latest, emitted = marks[0]
            verdict = DUPLICATES if digest == emitted else CONFLICTS
            return verdict, [(time, emitted)] if time > latest else marks

        matched = [emitted for _, emitted in self.matching(marks, time)]
        if not matched:
            return UNIQUE, self._with_mark(marks, (time, digest), in_place)
        verdict = DUPLICATES if digest in matched else CONFLICTS
        if not self.sliding:
            return verdict, marks
        return verdict, self._with_mark(
            marks, (time, digest if is_mark or digest in matched else min(matched)), in_place
        )

    def held_time(self, marks: list[Mark], time: int, digest: int) -> int:
        """That of the nearest mark that a record matches, with its payload if there is one; else NEVER."""
        matched = self.matching(marks, time) or [(NEVER, digest)]
        return min(matched, key=lambda mark: (mark[1] != digest, abs(mark[0] - time)))[0]

    def matching(self, marks: list[Mark], time: int) -> list[Mark]:
        """Those of a key's sorted marks that a record at this time matches."""
        if self.lifetime is None:
            return marks
        first = bisect_left(marks, (time - self.lifetime + 1,))
        return marks[first : bisect_left(marks, (time + self.lifetime,), first)]

    def _with_mark(self, marks: list[Mark], mark: Mark, in_place: bool) -> list[Mark]:
        at = bisect_left(marks, mark)
        if marks[at : at + 1] == [mark]:
            return marks
        marks = marks if in_place else marks.copy()
        marks.insert(at, mark)
        # A mark whose neighbours match all that it matches is dropped, or a busy key would keep them all.
        for middle in (at + 1, at, at - 1):
            if 0 < middle < len(marks) - 1:
                before, between, after = marks[middle - 1 : middle + 2]
                if after[0] - before[0] < 2 * self.span and before[1] == between[1] == after[1]:
                    del marks[middle]
        return marks


def check_count(value: object, setting: str, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1 or (most and value > most):
        allowed = f"from 1 to {most}" if most else "of at least 1"
        raise SettingError(f"${setting} must be a whole number {allowed}, not $value", value=brief(value))
