"""Reading a record's time from any of the forms that it comes in."""

import math
import re
import time
from datetime import date, datetime, timedelta, tzinfo
from datetime import timezone as FixedZone
from decimal import Decimal
from fractions import Fraction
from typing import Any, Final
from zoneinfo import ZoneInfo

import ciso8601
import numpy as np

from dedup_transforms.core.errors import BadRecord, Doubtful, SettingError, brief
from dedup_transforms.core.micros import (
    EARLIEST,
    LATEST,
    NAIVE_EPOCH,
    NANOS_PER_UNIT,
    NUMBER,
    datetime_micros,
    epoch_of,
    instant_nanos,
    is_finite_number,
    number_micros,
)
from dedup_transforms.core.records.dates import plain_number, read_date
from dedup_transforms.core.records.spellings import read_spelling, spare_nanos

UNIT_LIMITS: Final = (("s", 10**11), ("ms", 10**14), ("us", 10**17))
"""With no unit given, a number is in the first unit whose limit it is under, and else in ns."""
LOOKALIKES: Final = {
    "days": (10_000, 30_000),
    "excel": (30_000, 60_000),
    "ticks": (62 * 10**16, 65 * 10**16),
    "%Y%m%d": (1970 * 10**4, 2100 * 10**4),
    "%Y%m%d%H%M": (1970 * 10**8, 2100 * 10**8),
    "%Y%m%d%H%M%S": (1970 * 10**10, 2100 * 10**10),
    "%Y%m%d%H%M%S%f": (1970 * 10**13, 2100 * 10**13),
}
"""Numbers that are today's times in these units or formats, and by their size would be decades away."""


class RepeatedHour(Doubtful):
    """A local time that came twice, since the clocks were put back."""

    earlier: int
    later: int


class TimeReader:
    """Reads a time as microseconds since 1970. `strict` is for where the distance between times matters."""

    def __init__(
        self,
        time_unit: str | None = None,
        time_format: str | None = None,
        timezone: str | tzinfo | None = None,
        strict: bool = False,
    ) -> None:
        self.unit = "us" if time_unit == "µs" else time_unit
        if self.unit is not None and self.unit not in list(NANOS_PER_UNIT):
            raise SettingError(
                '$time_unit must be "s", "ms", "us", "ns", "days", "excel" or "ticks", not $value',
                value=brief(time_unit),
            )
        if time_format is not None:
            _check_format(time_format)
            if time_unit is not None:
                raise SettingError("give $time_unit (for numbers) or $time_format (for text), not both")
        self.format = time_format
        self.zone = _read_zone(timezone)
        self.refuses_lookalikes = strict and self.unit is None

    def read(self, value: Any, now: int = LATEST) -> int:
        """Raises BadRecord for a value that is not one time. A date with no year is not far past `now`."""
        if isinstance(value, str):
            return self._read_text(value.strip(), now)
        if type(value) is int or is_finite_number(value):
            return self._read_number(value) if self.format is None else self._read_text(str(value), now)
        if isinstance(value, np.datetime64) and value == value:  # a number, if no datetime holds it
            value = value.astype("datetime64[us]").item()
            if not isinstance(value, datetime):
                raise BadRecord("bad_time", "the time is outside the years 1 to 9999")
        if isinstance(value, datetime) and value == value:  # pandas' NaT is a datetime
            return self._read_local(value) if value.tzinfo is None else datetime_micros(value)
        if type(value) is date:
            return self._read_local(datetime(value.year, value.month, value.day))
        if isinstance(value, bytes):
            return self._read_text(value.decode("utf-8", "replace").strip(), now)
        if not isinstance(value, datetime) and (nanos := instant_nanos(value)) is not None:
            if not EARLIEST <= nanos // 1000 <= LATEST:
                raise BadRecord("bad_time", "the time is outside the years 1 to 9999")
            return nanos // 1000
        if (moment := read_spelling(value)) is not None:
            return self._read_local(moment)
        raise BadRecord("bad_time", f"{brief(value)} is not a time")

    def in_nanos(self, value: Any, micros: int) -> int:
        """The time to the nanosecond, given what `read` made of the value."""
        if isinstance(value, bytes):
            value = value.decode("utf-8", "replace")
        if self.format is not None and (isinstance(value, str) or is_finite_number(value)):
            return micros * 1000
        if isinstance(value, str) and NUMBER.fullmatch(text := plain_number(value.strip()) or value.strip()):
            value = int(text) if text.isdigit() else Decimal(text)
        if not is_finite_number(value):
            return micros * 1000 + (instant_nanos(value) or spare_nanos(value)) % 1000
        unit = self.unit or guess_unit(value)
        if unit == "excel":
            return micros * 1000
        exact = value if type(value) is int else Fraction(str(value))  # a float is the number that it prints
        return math.floor(exact * NANOS_PER_UNIT[unit]) + epoch_of(unit) * 1000

    def unit_hint(self, value: Any) -> str:
        """Words to end a message with, if the value's size speaks against the unit that it was read in."""
        if isinstance(value, str) and NUMBER.fullmatch(value.strip()):
            value = Decimal(value)
        if self.format or not is_finite_number(value):
            return ""
        likely, used = _lookalike(value) or guess_unit(value), self.unit or guess_unit(value)
        kind = "format" if "%" in likely else "unit"
        return "" if likely == used else f"; its size suggests the time {kind} {likely!r}, not {used!r}"

    def _read_text(self, text: str, now: int) -> int:
        if self.format is None and NUMBER.fullmatch(text):
            return self._read_number(int(text) if text.isdigit() else Decimal(text))
        try:
            moment = datetime.strptime(text, self.format) if self.format else ciso8601.parse_datetime(text)
        except (ValueError, OverflowError):
            if self.format:
                message = f"the time {brief(text)} does not match the time format {brief(self.format)}"
                raise BadRecord("bad_time", message) from None
        else:
            return self._read_local(moment) if self.zone and not moment.tzinfo else datetime_micros(moment)
        if number := plain_number(text):
            return self._read_number(Decimal(number))
        today = NAIVE_EPOCH + timedelta(microseconds=min(now, time.time_ns() // 1000))
        if spelled := read_spelling(text) or read_date(text, today.date()):
            return self._read_local(spelled)
        raise BadRecord(
            "bad_time", f"{brief(text)} is not a time in a known form: give time_format (--time-format)"
        )

    def _read_number(self, number: Any) -> int:
        unit = self.unit or guess_unit(number)
        if self.refuses_lookalikes and (likely := _lookalike(number)):
            kind = "format" if "%" in likely else "unit"
            raise Doubtful(
                "bad_time",
                f'the time {number} looks like one for time_{kind}="{likely}" (--time-{kind} {likely}), but'
                f' by its size is one for time_unit="{unit}": give whichever is right',
            )
        micros = number_micros(number, unit)
        if not EARLIEST <= micros <= LATEST:
            raise BadRecord(
                "bad_time",
                f"the time {brief(number)}, read in the unit {unit!r}, is outside the years 1 to 9999"
                + self.unit_hint(number),
            )
        return self._read_local(NAIVE_EPOCH + timedelta(microseconds=micros)) if unit == "excel" else micros

    def _read_local(self, moment: datetime) -> int:
        """A time that the clocks skipped is read with the offset from before."""
        if moment.tzinfo is None:
            if self.zone is None:
                return datetime_micros(moment)
            moment = moment.replace(tzinfo=self.zone)
        if is_repeated(moment):
            problem = RepeatedHour(
                "bad_time",
                f"the local time {moment:%Y-%m-%d %H:%M:%S} came twice in {moment.tzinfo}, as the clocks were"
                " put back: write times with their offsets",
            )
            problem.earlier, problem.later = datetime_micros(moment), datetime_micros(moment.replace(fold=1))
            raise problem
        return datetime_micros(moment)


def is_repeated(moment: datetime) -> bool:
    before, after = moment.utcoffset(), moment.replace(fold=1).utcoffset()
    return before is not None and after is not None and before > after


def read_seen_since(time: object) -> int | None:
    try:
        return None if time is None else TimeReader().read(time)
    except BadRecord:
        raise SettingError(
            "$seen_since must be a time such as 2024-05-01T12:00:00Z, not $given", given=brief(time)
        ) from None


def guess_unit(number: Any) -> str:
    for unit, limit in UNIT_LIMITS:
        if -limit < number < limit:
            return unit
    return "ns"


def _lookalike(number: Any) -> str | None:
    return next((likely for likely, (least, most) in LOOKALIKES.items() if least <= number < most), None)


def _check_format(time_format: str) -> None:
    try:
        if "%" not in time_format:
            raise ValueError("it has no % directive")
        datetime.strptime(datetime(2001, 2, 3, tzinfo=FixedZone.utc).strftime(time_format), time_format)
    except (ValueError, TypeError, re.error) as error:
        raise SettingError(
            '$time_format must be a strptime format such as "%d/%m/%Y %H:%M:%S", not $value',
            value=brief(time_format),
        ) from error


def _read_zone(zone: str | tzinfo | None) -> tzinfo | None:
    if hasattr(zone, "localize"):
        zone = str(zone)  # a pytz zone gives its 19th-century offset unless it is asked pytz's way
    if zone is None or isinstance(zone, tzinfo):
        return zone
    try:
        return datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-Z" and zone != "Zulu" else ZoneInfo(zone)
    except (ValueError, LookupError, OSError, TypeError):
        raise SettingError(
            '$timezone must be a name such as "Europe/Paris" or an offset such as "+02:00", not $value',
            value=brief(zone),
        ) from None
