"""Times and durations, which inside the package are whole microseconds."""

import math
import numbers
import re
from datetime import datetime, timedelta
from datetime import timezone as FixedZone
from decimal import Decimal
from typing import Any, Final, Protocol

from dedup_transforms.core.errors import SettingError, brief

SECOND: Final = 1_000_000
MICROSECOND: Final = timedelta(microseconds=1)
NEVER: Final = -(2**63)
"""Minus infinity: the watermark before anything is known of it."""

_DAY: Final = 86400 * 10**9
NANOS_PER_UNIT: Final = {
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
    "days": _DAY,
    "excel": _DAY,
    "ticks": 100,
}

EPOCH: Final = datetime(1970, 1, 1, tzinfo=FixedZone.utc)
NAIVE_EPOCH: Final = datetime(1970, 1, 1)
EARLIEST: Final = (datetime.min - NAIVE_EPOCH) // MICROSECOND
LATEST: Final = (datetime.max - NAIVE_EPOCH) // MICROSECOND
_EPOCHS: Final = {"ticks": EARLIEST, "excel": (datetime(1899, 12, 30) - NAIVE_EPOCH) // MICROSECOND}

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
NUMBER: Final = re.compile(r"[-+]?([0-9]{1,40}(\.[0-9]{0,40})?|\.[0-9]{1,40})([eE][-+]?[0-9]{1,3})?")


class _BeamDuration(Protocol):
    micros: int


DurationLike = float | str | timedelta | _BeamDuration


def read_duration(value: DurationLike, setting: str) -> int:
    """Reads seconds, a `timedelta`, a Beam `Duration` or text such as "10m" or "1h30m"."""
    micros = _duration_micros(value)
    if micros is None:
        raise SettingError(
            f'${setting} must be $durations such as "0.5s", "10m" or "2h", not $value',
            durations="seconds, a timedelta, or text",
            value=brief(value),
        )
    if not 0 <= micros <= LATEST:
        raise SettingError(f"${setting} must be from zero to 8,000 years, not $value", value=brief(value))
    return micros


def _duration_micros(value: Any) -> int | None:
    if isinstance(value, timedelta):
        return value // MICROSECOND
    if isinstance(value, str):
        text = value.strip().lower()
        parts = [(text, "s")] if NUMBER.fullmatch(text) else _DURATION_PART.findall(text)
        leftover = not NUMBER.fullmatch(text) and _DURATION_PART.sub("", text)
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
    if whole == number or nanos_per_unit < 1000:
        return whole * nanos_per_unit // 1000
    micros_per_unit = nanos_per_unit // 1000
    return whole * micros_per_unit + int(round((number - whole) * micros_per_unit))  # noqa: RUF046


def epoch_of(unit: str) -> int:
    """The time that a unit's numbers count from."""
    return _EPOCHS.get(unit, 0)


def number_micros(number: Any, unit: str) -> int:
    """The time that an epoch number stands for."""
    return scale_to_micros(number, NANOS_PER_UNIT[unit]) + epoch_of(unit)


def datetime_micros(moment: datetime) -> int:
    """A time with no zone is UTC: the host's zone never matters."""
    return (moment - (NAIVE_EPOCH if moment.utcoffset() is None else EPOCH)) // MICROSECOND


def instant_nanos(value: Any) -> int | None:
    """Nanoseconds since 1970 of a `datetime`, or of Beam's, protobuf's or NumPy's; else None."""
    if isinstance(value, datetime):
        return datetime_micros(value) * 1000 + getattr(value, "nanosecond", 0)  # pandas has the last
    if type(value).__name__ == "datetime64" and value == value:
        seconds = value.astype("datetime64[s]")  # the unit with the widest range
        return int(seconds.astype("int64")) * 10**9 + int((value - seconds).astype("m8[ns]").astype("int64"))
    if type(value).__name__ != "Timestamp":
        return None
    if hasattr(value, "ToNanoseconds"):
        return int(value.ToNanoseconds())
    return int(getattr(value, "nanos", None) or value.micros * 1000) if hasattr(value, "micros") else None


def show_time(micros: int) -> str:
    return (EPOCH + min(max(micros, EARLIEST), LATEST) * MICROSECOND).isoformat().replace("+00:00", "Z")


def show_duration(micros: int) -> str:
    """The shortest exact text that `read_duration` reads back."""
    unit = next(u for u in ("d", "h", "m", "s", "ms", "us") if micros % _DURATION_UNITS[u] == 0)
    return f"{micros // _DURATION_UNITS[unit]}{unit}" if micros else "0s"
