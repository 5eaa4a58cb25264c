"""A record's version, as bytes that compare as the versions do. docs/internals/formats.md specifies them."""

import numbers
import re
from collections.abc import Sequence
from datetime import date, datetime, tzinfo
from decimal import Decimal
from typing import Any, Final

import ciso8601
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import (
    BadRecord,
    Doubtful,
    SettingError,
    SettingTypeError,
    as_bad_record,
    brief,
    call,
)
from dedup_transforms.core.micros import datetime_micros, instant_nanos
from dedup_transforms.core.records.expression import read_lsn
from dedup_transforms.core.records.fields import MISSING, Field, Name, get_field
from dedup_transforms.core.records.reading import Function, is_field
from dedup_transforms.core.records.times import is_repeated

VERSION_FORMAT: Final = 1

OrderBy = Field | Sequence[Field] | Function

_LOWEST, _NEGATIVE, _ZERO, _POSITIVE, _INSTANT, _TEXT = (bytes([tag]) for tag in (1, 2, 3, 4, 6, 7))
_EXPONENT_BIAS: Final = 2**15
_INSTANT_BIAS: Final = 2**71
_INVERTED: Final = bytes(range(255, -1, -1))
_SMALL_INT: Final = 10**40
_START_BY_DIGITS: Final = [_POSITIVE + (_EXPONENT_BIAS + n - 1).to_bytes(2, "big") for n in range(41)]

# These are part of the format, so they don't follow what else a time or a library may come to accept.
_DECIMAL: Final = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,4})?", re.ASCII)
_ISO: Final = re.compile(
    r"\d{4}-?\d\d-?\d\d(?:[Tt ]\d\d(?::?\d\d(?::?\d\d(?:[.,]\d{1,6}(\d*))?)?)?"
    r"(?:[Zz]|[-+]\d\d(?::?\d\d)?)?)?",
    re.ASCII,
)
_NOT_FINITE: Final = re.compile(r"NaN|nan|[-+]?[Ii]nf(?:inity)?")
_BLANKS: Final = " \t\r\n"


class VersionReader:
    """Reads what `order_by` names. A list from a function or an expression counts as several parts."""

    def __init__(self, order_by: OrderBy, allows_text: bool = False, zone: tzinfo | None = None) -> None:
        self._allows_text, self._zone = allows_text, zone
        self.order_by: tuple[Field, ...] | Function
        if callable(order_by):
            self.order_by = order_by
            return
        fields: tuple[Any, ...] = tuple(order_by) if isinstance(order_by, list | tuple) else (order_by,)
        if not fields or not all(map(is_field, fields)):
            raise SettingTypeError(
                "$order_by must be a field name, a list of them or a function, not $value",
                value=brief(order_by),
            )
        self.order_by = fields

    def read(self, record: Any) -> bytes:
        """Raises BadRecord for a record whose version can't be used."""
        source: Field | None = None
        try:
            if not isinstance(self.order_by, tuple):
                return self._encode(call(self.order_by, record), None)
            version = b""
            for source in self.order_by:
                version += self._encode(get_field(record, source), source)
            return version
        except BadRecord as error:
            if source is None or isinstance(error, Doubtful):
                raise
            raise BadRecord(error.reason, f"{error.message}, in {source!r}") from None
        except Exception as error:
            raise as_bad_record(error, "bad_version", "the version can't be read") from error

    def encode_column(self, values: list[Any]) -> list[bytes]:
        """One part of many versions. Gives b"" for each that is left to `read`."""
        if set(map(type, values)) == {int} and min(values) > 0 and max(values) < _SMALL_INT:
            numbers = (b"%d " * len(values) % tuple(values)).split()
            return [_START_BY_DIGITS[len(digits)] + digits.rstrip(b"0") + b"\0" for digits in numbers]
        return list(map(self._encode_plain, values))

    def describe(self) -> dict[str, str]:
        """The settings that give stored versions their meaning, as text that is the same in every process."""
        order_by = repr(list(self.order_by)) if isinstance(self.order_by, tuple) else "a function"
        return {"order_by": order_by, "version_format": str(VERSION_FORMAT)}

    def _encode(self, value: Any, source: Field | None) -> bytes:
        if not isinstance(value, list | tuple) or isinstance(source, Name):
            return self._encode_part(value, source)
        if not value:
            raise _blank("empty")
        return b"".join(self._encode_part(part, source) for part in value)

    def _encode_plain(self, value: Any) -> bytes:
        try:
            return self._encode_part(value, None) if type(value) in (int, str, float, datetime) else b""
        except Exception:  # `read` will meet it again, and name it
            return b""

    def _encode_part(self, value: Any, source: Field | None) -> bytes:
        part = encode_part(value)
        if part[:1] == _TEXT and not self._allows_text:
            raise _refuse_text(value, source)
        if self._zone and part[:1] == _INSTANT:
            moment = ciso8601.parse_datetime(value.strip(_BLANKS)) if isinstance(value, str) else value
            is_local = isinstance(moment, datetime) and moment.tzinfo is None
            if is_local and is_repeated(moment.replace(tzinfo=self._zone, fold=0)):
                raise refuse_repeated_hour(value)
        return part


def refuse_repeated_hour(value: Any) -> Doubtful:
    return Doubtful(
        "bad_version",
        f"the local time {brief(value)} came twice, as the clocks were put back, so it can't tell which"
        " record is the latest: write times with their offsets, or order by another field",
    )


def _refuse_text(text: str, source: Field | None) -> Doubtful:
    remedy = "Write it as one, or for the order of its letters give text_versions=True (--text-versions)"
    if read_lsn(text.strip()) is not None:
        name = source if isinstance(source, str) else "..."
        remedy = (
            f'For a position in PostgreSQL\'s log, give order_by=Expression("lsn({name})")'
            f" (--order-by 'lsn({name})')"
        )
    named = "" if source is None else f", in {source!r},"
    return Doubtful(
        "bad_version",
        f"the version {brief(text)}{named} is neither a number nor a time in ISO 8601. {remedy}",
    )


def time_version(micros: int) -> bytes:
    """The version of an event time. It equals that of the same instant in a field."""
    return encode_instant(int(micros) * 1000)


def time_versions(micros: NDArray[np.int64], spare_nanos: NDArray[np.int64] | int = 0) -> list[bytes]:
    if micros.min(initial=0) >= 0 and micros.max(initial=0) < 2**63 // 1000:
        grid = np.empty(len(micros), [("start", "V2"), ("nanos", ">i8")])
        grid["start"], grid["nanos"] = encode_instant(0)[:2], micros * 1000 + spare_nanos
        versions: list[bytes] = grid.view("V10").tolist()
        return versions
    try:
        return list(map(encode_instant, (micros.astype(object) * 1000 + spare_nanos).tolist()))
    except OverflowError:  # Beam stamps an element that has no time with the start or the end of time
        raise SettingError(
            "the elements have no timestamps to tell which is the latest: give $order_by or $event_time"
        ) from None


def encode_part(value: Any) -> bytes:
    """The version that is this one value. Raises BadRecord."""
    if type(value) is int and 0 < value < _SMALL_INT:  # the usual version, at less cost
        digits = b"%d" % value
        return _START_BY_DIGITS[len(digits)] + digits.rstrip(b"0") + b"\0"
    if isinstance(value, str):
        return _encode_text(value)
    if value is None or value is MISSING:
        raise _blank("null" if value is None else "missing")
    if isinstance(value, float):
        return _encode_number(Decimal(float.__repr__(value)))
    if isinstance(value, Decimal):
        return _encode_number(value)
    if isinstance(value, np.floating):
        return _encode_number(Decimal(str(value)))
    if isinstance(value, numbers.Integral) and not isinstance(value, bool | np.timedelta64):
        return _encode_number(Decimal(int(value)))
    if isinstance(value, date | np.datetime64) and value != value:
        raise _blank("NaT")
    if (nanos := instant_nanos(value)) is not None:
        return encode_instant(nanos)
    if isinstance(value, date):
        return time_version(datetime_micros(datetime(value.year, value.month, value.day)))
    raise BadRecord(
        "bad_version", f"the version must be a number, a time or text, not {type(value).__qualname__}"
    )


def read_instant(text: str) -> int | None:
    """Nanoseconds since 1970, if the text is a date or a time in ISO 8601. With no offset it is in UTC."""
    if (found := _ISO.fullmatch(text)) is None:
        return None
    try:
        nanos = datetime_micros(ciso8601.parse_datetime(text)) * 1000
    except (ValueError, OverflowError):
        return None
    return nanos + int(found[1][:3].ljust(3, "0")) if found[1] else nanos


def read_decimal(text: str) -> Decimal | None:
    return Decimal(text) if _DECIMAL.fullmatch(text) else None


def _encode_text(text: str) -> bytes:
    bare = str.strip(text, _BLANKS)
    if bare.isdigit() and bare.isascii() and len(bare) <= 40:
        return encode_part(int(bare))
    if (nanos := read_instant(bare)) is not None:
        return encode_instant(nanos)
    if (number := read_decimal(bare)) is not None:
        return _encode_number(number)
    if not bare:
        raise _blank("empty")
    if _NOT_FINITE.fullmatch(bare):  # as text, a table's NaN or -inf would be above every number for good
        return _encode_number(Decimal(bare))
    return _TEXT + str.encode(text, "utf-8", "surrogatepass").replace(b"\0", b"\0\xff") + b"\0"


def _encode_number(number: Decimal) -> bytes:
    if number.is_nan():
        raise _blank("NaN")
    if number.is_infinite():
        if number.is_signed():
            return _LOWEST
        raise BadRecord("bad_version", "the version is infinite, so no later one could replace it")
    if not number:
        return _ZERO
    if not -_EXPONENT_BIAS <= number.adjusted() < _EXPONENT_BIAS:
        raise BadRecord("bad_version", "the version is a number whose exponent is out of range")
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0").encode()
    size = (_EXPONENT_BIAS + number.adjusted()).to_bytes(2, "big") + digits + b"\0"
    return _NEGATIVE + size.translate(_INVERTED) if number.is_signed() else _POSITIVE + size


def encode_instant(nanos: int) -> bytes:
    return _INSTANT + (nanos + _INSTANT_BIAS).to_bytes(9, "big")


def _blank(word: str) -> BadRecord:
    return BadRecord("missing_version", f"the version is {word}")
