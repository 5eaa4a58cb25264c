"""Reading times and durations. Inside the package both are whole microseconds."""

import math
import numbers
import re
from collections.abc import Callable
from datetime import date, datetime, timedelta, tzinfo
from datetime import timezone as FixedZone
from decimal import Decimal
from typing import Any, Final, Protocol
from zoneinfo import ZoneInfo

import ciso8601

from dedup_transforms.core.errors import BadRecord, brief

SECOND: Final = 1_000_000
MICROSECOND: Final = timedelta(microseconds=1)
NEVER: Final = -(2**63)
"""Minus infinity: the watermark before anything is known of it."""

NANOS_PER_UNIT: Final = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
UNIT_LIMITS: Final = (("s", 10**11), ("ms", 10**14), ("us", 10**17))
"""With no unit given, a number is in the first unit whose limit it is under, and else in ns."""

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=FixedZone.utc)
_NAIVE_EPOCH: Final = datetime(1970, 1, 1)
EARLIEST: Final = (datetime.min - _NAIVE_EPOCH) // MICROSECOND
LATEST: Final = (datetime.max - _NAIVE_EPOCH) // MICROSECOND

_DURATION_UNITS: Final = {
    name: micros
    for names, micros in {
        "us µs microsecond microseconds": 1,
        "ms millisecond milliseconds": 1000,
        "s sec secs second seconds": SECOND,
        "m min mins minute minutes": 60 * SECOND,
        "h hr hrs hour hours": 3600 * SECOND,
        "d day days": 86400 * SECOND,
        "w week weeks": 7 * 86400 * SECOND,
    }.items()
    for name in names.split()
}
_DURATION_PART: Final = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) *([a-zµ]+) *")
_NUMBER: Final = re.compile(r"[-+]?([0-9]{1,40}(\.[0-9]{0,40})?|\.[0-9]{1,40})([eE][-+]?[0-9]{1,3})?")


class _BeamDuration(Protocol):
    micros: int


DurationLike = float | str | timedelta | _BeamDuration


def read_duration(value: DurationLike, setting: str) -> int:
    """Reads seconds, a `timedelta`, a Beam `Duration` or text such as "10m" or "1h30m"."""
    micros = _duration_micros(value)
    if micros is None:
        raise ValueError(
            f'{setting} must be seconds, a timedelta, or text such as "0.5s", "10m" or "2h",'
            f" not {brief(value)}"
        )
    if not 0 <= micros <= LATEST:
        raise ValueError(f"{setting} must be from zero to 8,000 years, not {brief(value)}")
    return micros


def _duration_micros(value: Any) -> int | None:
    if isinstance(value, timedelta):
        return value // MICROSECOND
    if isinstance(value, str):
        text = value.strip().lower()
        parts = [(text, "s")] if _NUMBER.fullmatch(text) else _DURATION_PART.findall(text)
        leftover = not _NUMBER.fullmatch(text) and _DURATION_PART.sub("", text)
        if leftover or not parts or any(unit not in _DURATION_UNITS for _, unit in parts):
            return None
        return round(sum(Decimal(number) * _DURATION_UNITS[unit] for number, unit in parts))
    if is_finite_number(value):
        return scale_to_micros(value, NANOS_PER_UNIT["s"])
    return int(value.micros) if type(value).__name__ == "Duration" and hasattr(value, "micros") else None


def is_finite_number(value: Any) -> bool:
    if isinstance(value, numbers.Integral):
        return not isinstance(value, bool)
    return isinstance(value, numbers.Real | Decimal) and math.isfinite(value)


def scale_to_micros(number: Any, nanos_per_unit: int) -> int:
    """Whole nanoseconds are cut off. Fractions are rounded, since the float 1.001 is a hair under it."""
    whole = math.floor(number) if not isinstance(number, numbers.Integral) else int(number)
    if whole == number or nanos_per_unit == 1:
        return whole * nanos_per_unit // 1000
    micros_per_unit = nanos_per_unit // 1000
    return whole * micros_per_unit + int(round((number - whole) * micros_per_unit))  # noqa: RUF046


def datetime_micros(moment: datetime) -> int:
    """A time with no zone is UTC: the host's zone never matters."""
    return (moment - (_NAIVE_EPOCH if moment.utcoffset() is None else _EPOCH)) // MICROSECOND


def instant_nanos(value: Any) -> int | None:
    """Nanoseconds since 1970 of a `datetime`, or a Beam or protobuf `Timestamp`; None for any other value."""
    if isinstance(value, datetime):
        return datetime_micros(value) * 1000 + getattr(value, "nanosecond", 0)  # pandas has the last
    if type(value).__name__ != "Timestamp":
        return None
    if hasattr(value, "ToNanoseconds"):
        return int(value.ToNanoseconds())
    return int(getattr(value, "nanos", None) or value.micros * 1000) if hasattr(value, "micros") else None


def show_time(micros: int) -> str:
    return (_EPOCH + min(max(micros, EARLIEST), LATEST) * MICROSECOND).isoformat().replace("+00:00", "Z")


def show_duration(micros: int) -> str:
    """The shortest exact text that `read_duration` reads back."""
    unit = next(u for u in ("d", "h", "m", "s", "ms", "us") if micros % _DURATION_UNITS[u] == 0)
    return f"{micros // _DURATION_UNITS[unit]}{unit}" if micros else "0s"


class TimeReader:
    """Reads a record's time as microseconds since 1970.

    A local time that a clock change repeats or skips is read with the offset from before the change,
    and `on_ambiguous` is told.
    """

    def __init__(
        self,
        time_unit: str | None = None,
        time_format: str | None = None,
        timezone: str | tzinfo | None = None,
        on_ambiguous: Callable[[datetime], None] | None = None,
    ) -> None:
        self.unit = "us" if time_unit == "µs" else time_unit
        if self.unit is not None and self.unit not in list(NANOS_PER_UNIT):
            raise ValueError(f'time_unit must be "s", "ms", "us" or "ns", not {brief(time_unit)}')
        if time_format is not None:
            _check_format(time_format)
            if time_unit is not None:
                raise ValueError("give time_unit (for numbers) or time_format (for text), not both")
        self.format = time_format
        self.zone = _read_zone(timezone)
        self._on_ambiguous = on_ambiguous

    def read(self, value: Any) -> int:
        """Raises BadRecord for a value that is no time."""
        if isinstance(value, str):
            return self._read_text(value.strip())
        if type(value) is int or is_finite_number(value):
            return self._read_number(value) if self.format is None else self._read_text(str(value))
        if isinstance(value, datetime) and value == value:  # pandas' NaT is a datetime
            return self._read_datetime(value)
        if type(value) is date:
            return self._read_datetime(datetime(value.year, value.month, value.day))
        if isinstance(value, bytes):
            return self._read_text(value.decode("utf-8", "replace").strip())
        if not isinstance(value, datetime) and (nanos := instant_nanos(value)) is not None:
            return nanos // 1000
        raise BadRecord("bad_time", f"{brief(value)} is not a time")

    def _read_text(self, text: str) -> int:
        if self.format is None and _NUMBER.fullmatch(text):
            return self._read_number(int(text) if text.isdigit() else Decimal(text))
        try:
            moment = datetime.strptime(text, self.format) if self.format else ciso8601.parse_datetime(text)
        except (ValueError, OverflowError):
            expected = (
                f"does not match the time format {brief(self.format)}"
                if self.format
                else "is neither ISO 8601 nor an epoch number: give a time format"
            )
            raise BadRecord("bad_time", f"the time {brief(text)} {expected}") from None
        return self._read_datetime(moment)

    def _read_number(self, number: Any) -> int:
        unit = self.unit or guess_unit(number)
        micros = scale_to_micros(number, NANOS_PER_UNIT[unit])
        if not EARLIEST <= micros <= LATEST:
            raise BadRecord(
                "bad_time",
                f"the time {brief(number)}, read in the unit {unit!r}, is outside the years 1 to 9999"
                + self.unit_hint(number),
            )
        return micros

    def unit_hint(self, value: Any) -> str:
        """Words to end a message with, if the value's size speaks against the unit that was given."""
        if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
            value = Decimal(value)
        if self.unit is None or not is_finite_number(value) or guess_unit(value) == self.unit:
            return ""
        return f"; its size suggests the time unit {guess_unit(value)!r}, not {self.unit!r}"

    def _read_datetime(self, moment: datetime) -> int:
        if self.zone is not None and moment.tzinfo is None:
            moment = moment.replace(tzinfo=self.zone)
            if self._on_ambiguous and moment.utcoffset() != moment.replace(fold=1).utcoffset():
                self._on_ambiguous(moment)
        return datetime_micros(moment)


def guess_unit(number: Any) -> str:
    for unit, limit in UNIT_LIMITS:
        if -limit < number < limit:
            return unit
    return "ns"


def _check_format(time_format: str) -> None:
    try:
        if "%" not in time_format:
            raise ValueError("it has no % directive")
        datetime.strptime(datetime(2001, 2, 3, tzinfo=FixedZone.utc).strftime(time_format), time_format)
    except (ValueError, TypeError, re.error) as error:
        raise ValueError(
            f'time_format must be a strptime format such as "%d/%m/%Y %H:%M:%S", not {brief(time_format)}'
        ) from error


def _read_zone(zone: str | tzinfo | None) -> tzinfo | None:
    if hasattr(zone, "localize"):
        zone = str(zone)  # a pytz zone gives its 19th-century offset unless it is asked pytz's way
    if zone is None or isinstance(zone, tzinfo):
        return zone
    try:
        return datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-Z" and zone != "Zulu" else ZoneInfo(zone)
    except (ValueError, LookupError, OSError, TypeError):
        raise ValueError(
            f'timezone must be a name such as "Europe/Paris" or an offset such as "+02:00", not {brief(zone)}'
        ) from None
