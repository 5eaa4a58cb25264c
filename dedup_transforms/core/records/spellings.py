"""Times as MongoDB, Java, Jackson, Go, JavaScript and .NET print them. Each form has only one meaning."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from typing import Any, Final
from zoneinfo import ZoneInfo

from ciso8601 import parse_datetime

from dedup_transforms.core.micros import EPOCH

_MONTHS: Final = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_WEEKDAY: Final = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
_MONTH: Final = f"(?P<month>{'|'.join(_MONTHS)})"
_DAY: Final = "(?P<day>[0-9]{1,2})"
_YEAR: Final = "(?P<year>[0-9]{4})"
_CLOCK: Final = r"(?P<clock>[0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?)"
# A zone's abbreviation alone is not read: CST is in Chicago, Havana and Shanghai.
_OFFSET: Final = "(?:GMT|UTC|(?:GMT|UTC)?(?P<offset>[-+][0-9]{2}:?[0-9]{2}))"
_CALENDAR_FORMS: Final = tuple(
    re.compile(form)
    for form in (
        rf"{_YEAR}-(?P<month>[0-9]{{2}})-{_DAY} {_CLOCK} {_OFFSET}(?: [-+\w]+)?(?: m=[-+][0-9.]+)?",  # Go
        rf"{_WEEKDAY} {_MONTH} {_DAY} {_YEAR} {_CLOCK} {_OFFSET}(?: \(.*\))?",  # JavaScript
        rf"{_WEEKDAY}, {_DAY} {_MONTH} {_YEAR} {_CLOCK} {_OFFSET}",  # its toUTCString, and HTTP
        rf"{_WEEKDAY} {_MONTH}  ?{_DAY} {_CLOCK} {_OFFSET} {_YEAR}",  # java.util.Date
    )
)
_JAVA_ZONED: Final = re.compile(r"(?P<iso>[0-9][^\[]+)\[(?P<zone>[-+:/\w]+)\]")
_MONGO_SHELL: Final = re.compile(r"""ISODate\(["'](?P<iso>.+)["']\)""")
# The number is in UTC. The offset only tells where the writer was.
_DOT_NET: Final = re.compile(r"\\?/Date\((?P<millis>-?[0-9]{1,15})(?:[-+][0-9]{4})?\)\\?/")
_PAST_MICROS: Final = re.compile(r"(?:[0-9]:[0-9]{2}|[Tt ][0-9]{6})[.,:][0-9]{6}([0-9]{1,3})")


def spare_nanos(value: Any) -> int:
    """Those that a time has past its microseconds, if it is text or one of these structures."""
    match value:
        case str(text) | {"$date": str(text)}:
            return int(found[1].ljust(3, "0")) if (found := _PAST_MICROS.search(text)) else 0
        case [_, _, _, _, _, _, int(nanos)] | {"nano": int(nanos)} | {"nanos": int(nanos)}:
            return nanos % 1000
    return 0


def read_spelling(value: Any) -> datetime | None:
    """None for a value that is in none of the forms, or is no real time. The result may have no zone."""
    try:
        return _read_text(value) if isinstance(value, str) else _read_structure(value)
    except (ValueError, OverflowError, LookupError, OSError):  # the last two are ZoneInfo's
        return None


def _read_text(text: str) -> datetime | None:
    for form in _CALENDAR_FORMS:
        if found := form.fullmatch(text):
            month = int(found["month"]) if found["month"].isdigit() else _MONTHS.index(found["month"]) + 1
            day = f"{found['year']}-{month:02}-{int(found['day']):02}"
            return parse_datetime(f"{day}T{found['clock']}{found['offset'] or 'Z'}")
    if found := _JAVA_ZONED.fullmatch(text):
        moment = parse_datetime(found["iso"])
        return moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(found["zone"]))
    if found := _MONGO_SHELL.fullmatch(text):
        return _read_structure({"$date": found["iso"]})
    if found := _DOT_NET.fullmatch(text):
        return EPOCH + timedelta(milliseconds=int(found["millis"]))
    return None


def _read_structure(value: Any) -> datetime | None:
    if isinstance(value, list | tuple):  # Jackson's LocalDate and LocalDateTime, less any zeros at the end
        if len(value) not in (3, 5, 6, 7) or set(map(type, value)) != {int} or value[0] < 1000:
            return None
        year, month, day, hour, minute, second, nanos = (*value, 0, 0, 0, 0)[:7]
        return datetime(year, month, day, hour, minute, second, nanos // 1000)
    match value if isinstance(value, Mapping) else None:
        case {"$date": str(iso)}:
            moment = parse_datetime(iso)
            return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
        case {"$date": {"$numberLong": str(millis)}} | {"$date": int(millis)} if type(millis) is not bool:
            return EPOCH + timedelta(milliseconds=int(millis))
        case {"$timestamp": {"t": int(seconds)}}:
            return EPOCH + timedelta(seconds=seconds)
        case {"epochSecond": int(whole), "nano": int(nanos)} | {"seconds": int(whole), "nanos": int(nanos)}:
            return EPOCH + timedelta(seconds=whole, microseconds=nanos // 1000)  # Java's Instant
    return None
