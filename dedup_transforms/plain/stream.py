"""The rules for one process, with no Beam."""

import math
from collections.abc import Hashable, Iterable
from datetime import datetime
from types import EllipsisType
from typing import Any, Final

from dedup_transforms.clock import wall_clock
from dedup_transforms.core.errors import BadRecord, SettingError, brief
from dedup_transforms.core.micros import (
    EARLIEST,
    LATEST,
    NEVER,
    NUMBER,
    SECOND,
    DurationLike,
    datetime_micros,
    is_finite_number,
    number_micros,
    read_duration,
    show_time,
)
from dedup_transforms.core.records.reading import EventTimeReader
from dedup_transforms.core.records.times import TimeReader, guess_unit
from dedup_transforms.core.rules.rules import LATE, UNIQUE, Rules, Verdict
from dedup_transforms.core.rules.seen import SeenSet
from dedup_transforms.core.snapshot import check_settings
from dedup_transforms.core.values import dump_value, load_value, seal_state, unseal_state
from dedup_transforms.plain.ids import Ids
from dedup_transforms.plain.partitions import Partitions

_KIND: Final = "StreamDeduplicator"
_VERSION: Final = 3
_IMPLIED_BY_VERSION_1: Final[dict[str, Any]] = {"invalid": 0, "time_unit": "s", "partitions": []}
_MAX_FUTURE: Final = 3600 * SECOND
_REMEDY: Final = (
    '. Use judge, which names every record\'s output, or give discard="{}" to have False for these'
)


class StreamDeduplicator:
    """Lets each key through once, and remembers it for as long as a retry could be on time.

    `duplicates`, `late` and `invalid` count the records that were held back. It is not thread-safe.

    Args:
        allowed_lateness: How far a record may be behind the newest time. With a unit, as in "10m", times are
            read as the transforms read them. A bare number is in the times' own unit, whichever that is.
        time_unit: The unit of times that are numbers.
        max_future: A time that is further than this ahead of the wall clock is invalid. It is "1h" by default
            where the lateness has a unit.
        partitions: The horizon waits for each of these, even before its first record.
        allow_placeholders: Takes a key such as "NULL" or "NA" for a real one. None and "" never are.
        discard: "late", "invalid" or both: the records for which `process` returns False, and doesn't raise.
    """

    def __init__(
        self,
        allowed_lateness: DurationLike,
        *,
        time_unit: str | None = None,
        max_future: DurationLike | EllipsisType | None = ...,
        partitions: Iterable[Hashable] | None = None,
        allow_placeholders: bool = False,
        discard: str | Iterable[str] = (),
    ) -> None:
        self.duplicates = 0
        self.late = 0
        self.invalid = 0
        self._rules = Rules(read_duration(allowed_lateness, "allowed_lateness"))
        self._is_bare = _is_bare_number(allowed_lateness)
        self._given_unit = TimeReader(time_unit).unit
        self._given_max_future = max_future
        self._own_unit = self._given_unit or ("s" if self._is_bare else None)
        self._read_times_in(self._own_unit)
        self._ids = Ids(allow_placeholders)
        self._discard = _read_discard(discard) + ["late"] * self._is_bare
        self._partitions = Partitions(() if partitions is None else partitions)
        self._seen: SeenSet[Hashable] = SeenSet(self._rules)
        self._horizon = NEVER

    @property
    def horizon(self) -> float:
        """The slowest partition's highest time less the lateness, in seconds. Earlier records are late."""
        return -math.inf if self._horizon == NEVER else self._horizon / SECOND

    @property
    def watermark(self) -> float:
        """Another name for `horizon`."""
        return self.horizon

    def process(self, key: Hashable, event_time: Any, partition: Hashable = None) -> bool:
        """Returns True for a unique record, and False for a duplicate or one that `discard` names.

        Any other would be lost, and raises ValueError. With a bare number as lateness, a late one is False.
        """
        try:
            verdict = self._judge(key, event_time, partition)
        except BadRecord as error:
            if "invalid" not in self._discard:
                raise ValueError(error.message + _REMEDY.format("invalid")) from None
            self.invalid += 1
            return False
        if verdict is LATE and "late" not in self._discard:
            raise ValueError(
                f"the record is late: its time is before {show_time(self._horizon)}" + _REMEDY.format("late")
            )
        return verdict is UNIQUE

    def judge(self, key: Hashable, event_time: Any, partition: Hashable = None) -> str:
        """Returns the record's output: "unique", "duplicates", "late" or "invalid".

        Args:
            key: What a retry shares with its original.
            event_time: When the event happened.
            partition: Where the record came from. The slowest partition sets the horizon.
        """
        try:
            return self._judge(key, event_time, partition).output
        except BadRecord:
            self.invalid += 1
            return Verdict.INVALID.output

    def forget(self, key: Hashable) -> None:
        """Lets the key's next record through, if that is on time, as a handler that failed should."""
        self._seen.remove(key)

    def state_size(self) -> int:
        """The number of keys that are remembered."""
        return len(self._seen)

    def snapshot(self) -> bytes:
        """The state, for `restore`. Raises TypeError for a key or a partition that could not be restored."""
        state = {
            "duplicates": self.duplicates,
            "late": self.late,
            "horizon": self._horizon,
            "keys": [[dump_value(key), time] for key, (time, _) in self._seen],
            "invalid": self.invalid,
            "time_unit": self._unit,
            "partitions": self._partitions.dump(),
        }
        return seal_state(_KIND, _VERSION, {}, state)

    def restore(self, data: bytes) -> None:
        """Takes the state and counters of a snapshot. Raises ValueError, and changes nothing, for damage.

        The lateness may have changed. The horizon does not fall, since older keys are already forgotten.
        Times go on being read as they were for the snapshot, or retries would be far from their originals.
        """
        state = _IMPLIED_BY_VERSION_1 | unseal_state(_KIND, _VERSION, {}, data)[0]
        if self._given_unit or state["time_unit"] not in (None, "s"):
            check_settings({"time_unit": str(state["time_unit"])}, {"time_unit": str(self._own_unit)})
        self._seen = SeenSet(self._rules, marks=[(load_value(key), (time, 0)) for key, time in state["keys"]])
        self.duplicates, self.late, self.invalid = state["duplicates"], state["late"], state["invalid"]
        self._partitions.load(state["partitions"])
        self._horizon = state["horizon"]
        newest_key = max((time for _, time in state["keys"]), default=NEVER)
        self._advance(newest_key)
        newest = max(newest_key, self._horizon, *self._partitions.newest.values())
        self._read_times_in(self._own_unit if newest == NEVER else state["time_unit"], newest)

    def _read_times_in(self, unit: str | None, newest: int = NEVER) -> None:
        """No default refuses times like the `newest` that is held, such as milliseconds read as seconds."""
        max_future = self._given_max_future
        if isinstance(max_future, EllipsisType):
            is_off = self._is_bare or newest - wall_clock() > _MAX_FUTURE
            max_future = None if is_off else _MAX_FUTURE / SECOND
        self._unit = unit
        self._is_calendar = not (self._is_bare or newest > LATEST) or unit is None
        self._times = EventTimeReader("event_time", TimeReader(unit), max_future)
        self._plausible = NEVER  # times up to this need no look at the clock

    def _judge(self, key: Hashable, event_time: Any, partition: Hashable) -> Verdict:
        """Raises BadRecord before anything changes."""
        hash((key, partition))  # an unhashable one is an error, even when it is late
        self._ids.check_key(key)
        time = self._read_time(event_time)
        verdict = self._seen.judge(key, time, self._horizon)
        if partition is not None:
            self._partitions.advance(partition, time, verdict is LATE)
        if verdict is LATE:
            self.late += 1
        else:
            self.duplicates += verdict is not UNIQUE
            self._advance(time)
        return verdict

    def _advance(self, time: int) -> None:
        """Moves the horizon after the slowest partition, or after `time` if there are none."""
        horizon = self._rules.horizon(self._partitions.slowest if self._partitions.newest else time)
        if horizon > self._horizon:
            self._horizon = horizon
            self._seen.forget(horizon)

    def _read_time(self, value: Any) -> int:
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            time = number_micros(value, self._unit or guess_unit(value))
            if EARLIEST <= time <= self._plausible:
                return time
        now, max_future = wall_clock(), self._times.max_future
        self._plausible = LATEST if max_future is None else min(now + max_future, LATEST)
        if self._is_calendar:
            return self._times.read_value(value, now)[1]
        if isinstance(value, datetime) and value == value:  # pandas' NaT is a datetime
            time = datetime_micros(value)
        elif is_finite_number(value):
            time = number_micros(value, self._unit or "s")
        else:
            raise BadRecord(
                "bad_time", f"event_time must be a finite number or a datetime, not {brief(value)}"
            )
        if not self._times.is_plausible(time, now):
            raise self._times.too_far_ahead(time, value)
        return time


def _is_bare_number(duration: DurationLike) -> bool:
    return (
        bool(NUMBER.fullmatch(duration.strip())) if isinstance(duration, str) else is_finite_number(duration)
    )


def _read_discard(discard: Any) -> list[str]:
    names = list(discard) if isinstance(discard, Iterable) and not isinstance(discard, str) else [discard]
    if any(name not in ("late", "invalid") for name in names):
        raise SettingError(
            '$discard must be "late", "invalid" or a list of them, not $value', value=brief(discard)
        )
    return names
