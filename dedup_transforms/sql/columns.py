"""Typed columns: what `columns=` asks for, and the one stored form of each type's values."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, Final, NamedTuple
from uuid import UUID

import numpy as np

from dedup_transforms.core.errors import (
    BadRecord,
    Doubtful,
    SettingError,
    SettingTypeError,
    as_bad_record,
    brief,
    call,
)
from dedup_transforms.core.micros import NAIVE_EPOCH
from dedup_transforms.core.records.deletes import as_bool
from dedup_transforms.core.records.expression import Expression
from dedup_transforms.core.records.fields import MISSING, Field, get_field
from dedup_transforms.core.records.keys import encode_key
from dedup_transforms.core.records.placeholders import check_key
from dedup_transforms.core.records.reading import Function, is_field
from dedup_transforms.core.records.times import TimeReader
from dedup_transforms.core.records.versions import read_decimal
from dedup_transforms.sql.database import check_name
from dedup_transforms.sql.json_text import json_column
from dedup_transforms.sql.unavailable import MARK, is_unavailable

ColumnSettings = Mapping[str, tuple[Field | Function, type] | tuple[Field | Function, type, str] | type]
TIME_SETTINGS: Final = ("time_unit", "time_format", "timezone")

_MAX_EXPONENT: Final = 1000  # Written out, 1e999999999 would fill the memory.


class Column(NamedTuple):
    name: str
    source: Field | Function
    kind: type
    is_key: bool
    times: TimeReader | None
    may_be_unavailable: bool
    is_id: bool = False
    """Whether it is a number that is the whole key, and may be no placeholder."""

    def read(self, record: Any) -> Any:
        """The value to store: None, a bool, an int, a float, bytes or text. Raises BadRecord."""
        value = None
        try:
            value = call(self.source, record) if callable(self.source) else get_field(record, self.source)
            if type(value) is self.kind is int and -(2**63) <= value < 2**63:  # The usual value, at less cost
                return value
            is_empty = isinstance(value, str) and not value and (self.is_key or self.kind is not str)
            if value is not MISSING and value is not None and not is_empty:
                stored = self._convert(value)
                if self.is_id and isinstance(value, str):  # As a number, 1.23457E+15 would look whole.
                    check_key(encode_key(value.strip()), f" column {self.name!r}")
                return stored
        except Exception as error:
            if self.may_be_unavailable and is_unavailable(value):
                return MARK
            what = f"the column {self.name!r} takes {self.kind.__name__}"
            if isinstance(error, Doubtful) and self.times:
                own = 'A column can have a unit or format of its own, as in ("at", datetime, "days")'
                raise BadRecord(
                    "bad_time", f"{what}: {error}" + f". {own}" * ("time_unit" in str(error))
                ) from error
            if isinstance(error, ValueError) and not isinstance(error, Doubtful):
                raise BadRecord("unencodable", f"{what}: {error}") from error
            raise as_bad_record(error, "unencodable", what) from error
        if self.is_key:
            raise BadRecord(
                "missing_key",
                f"the key column {self.name!r} has no value; if a delete has it elsewhere,"
                " read it with an expression such as after.id || before.id",
            )
        return None

    def _convert(self, value: Any) -> Any:
        if self.times:
            moment = NAIVE_EPOCH + timedelta(microseconds=self.times.read(value))
            return moment.isoformat(timespec="microseconds") + "Z"
        stored = _CONVERTERS[self.kind](value)
        if self.is_key and self.kind is Decimal and "." in stored:
            return stored.rstrip("0").removesuffix(".")  # 1.0 and 1.00 are one key
        return stored


def read_columns(
    columns: ColumnSettings | None,
    key_columns: str | Sequence[str] | None,
    reading: Mapping[str, Any],
    is_upsert: bool,
) -> tuple[Column, ...]:
    """`reading` has the sink's settings for times."""
    if columns is None:
        if key_columns is not None:
            raise SettingError("$key_columns names some of $columns: give those too")
        return ()
    if not isinstance(columns, Mapping) or not columns:
        raise SettingTypeError(
            '$columns must be a dict such as {"cents": ("after.cents", int)}, not $value',
            value=brief(columns),
        )
    keys = list(key_columns) if isinstance(key_columns, list | tuple) else [key_columns]
    if key_columns is not None and not (keys and all(isinstance(k, str) and k in columns for k in keys)):
        raise SettingError("$key_columns must name some of $columns, not $value", value=brief(key_columns))
    read = tuple(
        _read_column(name, setting, name in keys, reading, is_upsert) for name, setting in columns.items()
    )
    if len({name.lower() for name in columns}) < len(read):
        raise SettingError("$columns has names that differ only by case, which SQLite takes as one")
    has_id = len(keys) == 1 and not reading.get("allow_placeholders")
    return tuple(c._replace(is_id=has_id and c.is_key and c.kind in (int, Decimal)) for c in read)


def _read_column(
    name: str, setting: Any, is_key: bool, reading: Mapping[str, Any], is_upsert: bool
) -> Column:
    check_name(name, "each of $columns must have")
    parts = setting if isinstance(setting, tuple | list) else (name, setting)
    form = parts[2] if len(parts) == 3 and parts[1] is datetime and isinstance(parts[2], str) else None
    source, kind = parts[:2] if form or len(parts) == 2 else (None, None)
    kind = dict if kind is list else kind
    if not (callable(source) or is_field(source)) or kind not in (datetime, *_CONVERTERS):
        raise SettingTypeError(
            "in $columns, $name must be a field and a type (int, float, Decimal, str, bool, bytes, datetime,"
            " date, UUID, or dict for JSON), not $value",
            name=brief(name),
            value=brief(setting),
        )
    if is_key and kind in (float, dict):
        raise SettingError("$key_columns can't have $name: floats and JSON make no key", name=brief(name))
    unit, time_format, zone = map(reading.get, TIME_SETTINGS)
    plain = source.fields[0] if isinstance(source, Expression) and source.is_name else source
    if form:
        unit, time_format = (None, form) if "%" in form else (form, None)
    elif reading.get("event_time") is not None and (is_key or reading["event_time"] not in (source, plain)):
        unit = time_format = None  # They are another field's, or would change keys that are stored.
    times = TimeReader(unit, time_format, zone, strict=True) if kind is datetime else None
    return Column(name, source, kind, is_key, times, is_upsert and not is_key)


def _as_number(value: Any) -> Decimal:
    number = value if isinstance(value, Decimal) else None
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = Decimal(int(value))
    elif isinstance(value, str | float | np.floating):
        number = read_decimal(str(value).strip())
    if number is None or not number.is_finite() or abs(number.adjusted()) > _MAX_EXPONENT:
        raise ValueError(f"{brief(value)} is not a finite number")
    return number if number else number.copy_abs()


def _as_int(value: Any) -> int:
    number = value if type(value) is int else _as_number(value)
    if number != int(number) or not -(2**63) <= number < 2**63:
        raise ValueError(f"{brief(value)} is not a whole number of 64 bits")
    if isinstance(value, float) and abs(value) >= 2**53:
        raise ValueError(f"the float {value} may have lost digits")
    return int(number)


def _as_float(value: Any) -> float:
    if not math.isfinite(number := value if type(value) is float else float(_as_number(value))):
        raise ValueError(f"{brief(value)} is not a finite float")
    return number


def _as_text(value: Any) -> str:
    if isinstance(value, UUID | numbers.Integral) and not isinstance(value, bool):
        return str(value if isinstance(value, UUID) else int(value))
    if not isinstance(value, str):
        raise ValueError(f"{brief(value)} is not text")
    if "\0" in value:
        raise ValueError("the text has a NUL character")
    return value.encode().decode()  # This refuses a lone surrogate, and leaves a subclass behind.


def _as_bytes(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(memoryview(value))


def _as_date(value: Any) -> str:
    day = datetime.strptime(value, "%Y-%m-%d").date() if isinstance(value, str) else value
    if type(day) is not date:
        raise ValueError(f"{brief(value)} is not a date such as 2024-05-01")
    return day.isoformat()


_CONVERTERS: Final[dict[type, Callable[[Any], Any]]] = {
    int: _as_int,
    float: _as_float,
    Decimal: lambda value: f"{_as_number(value):f}",
    str: _as_text,
    bool: as_bool,
    bytes: _as_bytes,
    date: _as_date,
    UUID: lambda value: str(UUID(str(value))),
    dict: json_column,
}
