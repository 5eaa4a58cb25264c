"""Times as spreadsheets and logs spell them, and as people write them."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from typing import Final

from dedup_transforms.core.errors import BadRecord, brief

_MONTH_NAMES: Final = "january february march april may june july august september october november december"
_MONTHS: Final = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, None)
}
_LONGEST: Final = 80
_CLOCK: Final = re.compile(
    r"(?<![0-9])(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(:(?P<second>[0-9]{2})([.,:](?P<fraction>[0-9]+))?)?"
    r"\s*((?P<half>[ap])\.?\s?m\b\.?)?\s*(?P<utc>z\b|utc|gmt)?"
    r"\s*((?P<sign>[-+])(?P<hours>[0-9]{1,2}):?(?P<minutes>[0-9]{2})?( utc)?)?"
)
_FILLER: Final = re.compile(
    r"\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|\b(at|of)\b|(?<=[0-9])(st|nd|rd|th|t)\b"
)
_TOKEN: Final = re.compile(r"[0-9]+|[^\W\d_]+")
_GROUPED_EPOCH: Final = re.compile(r"[0-9]{1,3}(?:([,.'’\s])[0-9]{3})(?:\1[0-9]{3}){2,}(?:(?!\1)[.,][0-9]+)?")  # noqa: RUF001
_COMMA_EPOCH: Final = re.compile(r"[0-9]{9,},[0-9]+")


class AmbiguousDate(BadRecord):
    """A date that is one day in some countries and another day in others."""


def plain_number(text: str) -> str | None:
    """An epoch number less its separators, if the text is one that has some."""
    if grouped := _GROUPED_EPOCH.fullmatch(text):
        return text.replace(grouped[1], "").replace(",", ".")
    return text.replace(",", ".") if _COMMA_EPOCH.fullmatch(text) else None


def read_date(text: str, today: date) -> datetime | None:
    """Raises AmbiguousDate. The result may have no zone."""
    if len(text) > _LONGEST:
        return None
    clock = _CLOCK.search(text.lower())
    try:
        days = _read_day(_FILLER.sub(" ", _CLOCK.sub(" ", text.lower(), count=1)), today)
        time_of_day = _read_clock(clock) if clock else time()
    except ValueError:
        return None
    if len(days) > 1:
        raise AmbiguousDate(
            "bad_time",
            f"the date {brief(text)} is ambiguous, {days[0]} or {days[1]}: give time_format (--time-format),"
            " which starts like '%d/%m/%Y' if the day is first, and like '%m/%d/%Y' if the month is",
        )
    return datetime.combine(days[0], time_of_day) if days else None


def _read_day(text: str, today: date) -> list[date]:
    """Every day that the text could mean."""
    tokens = _TOKEN.findall(text)
    named = [token for token in tokens if token in _MONTHS]
    numbers = [token for token in tokens if token.isdigit()]
    if len(named) + len(numbers) != len(tokens):
        return []
    if len(named) == 1 and len(numbers) == 1:  # syslog gives no year: it is the latest that has been
        years = range(today.year + 1, today.year - 9, -1)
        days = _real_days([(str(year), _MONTHS[named[0]], numbers[0]) for year in years])
        return [day for day in days if day <= today + timedelta(days=1)][-1:]
    if len(named) == 1 and len(numbers) == 2:
        day, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
        return _real_days([(year, _MONTHS[named[0]], day)])
    if named or len(numbers) != 3:
        return []
    first, second, third = numbers
    if len(first) == 4:
        return _real_days([(first, int(second), third)])
    if re.search(r"[0-9]\. ?[0-9]+\. ?[0-9]", text):  # nobody puts the month first with dots
        return _real_days([(third, int(second), first)])
    return _real_days([(third, int(second), first), (third, int(first), second), (first, int(second), third)])


def _real_days(candidates: list[tuple[str, int, str]]) -> list[date]:
    days = set()
    for year, month, day in candidates:
        with suppress(ValueError, OverflowError):
            if len(year) in (2, 4):
                century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900  # as strptime's %y
                days.add(date(century + int(year), month, int(day)))
    return sorted(days)


def _read_clock(clock: re.Match[str]) -> time:
    hour = int(clock["hour"])
    if clock["half"]:
        if hour > 12:
            raise ValueError("not an hour of a twelve-hour clock")
        hour = hour % 12 + 12 * (clock["half"] == "p")
    offset = timedelta(hours=int(clock["hours"] or 0), minutes=int(clock["minutes"] or 0))
    zone = timezone(-offset if clock["sign"] == "-" else offset) if clock["sign"] or clock["utc"] else None
    micros = int((clock["fraction"] or "")[:6].ljust(6, "0"))
    return time(hour, int(clock["minute"]), int(clock["second"] or 0), micros, zone)
