"""From an element to the row that the SQL sink stores."""

import enum
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Final, NamedTuple

import msgspec
from xxhash import xxh3_64_digest

from dedup_transforms.core.errors import Doubtful, SettingError, SettingTypeError, as_bad_record, call
from dedup_transforms.core.extractor import Extractor
from dedup_transforms.core.micros import LATEST, NEVER
from dedup_transforms.core.records.deletes import check_delete_when, is_delete
from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.json_numbers import has_long_numbers
from dedup_transforms.core.records.keys import CONTENT
from dedup_transforms.core.records.older import Edition
from dedup_transforms.core.records.reading import Function, Selector, check_function, parse_record
from dedup_transforms.core.records.versions import OrderBy, time_version
from dedup_transforms.core.settings import Settings
from dedup_transforms.sql.columns import TIME_SETTINGS, Column, ColumnSettings, read_columns
from dedup_transforms.sql.database import Values
from dedup_transforms.sql.json_text import record_bytes
from dedup_transforms.sql.unavailable import MARK, Path, find_gaps


class Order(enum.Enum):
    EVENT_TIME = "the event time"


BY_EVENT_TIME: Final = Order.EVENT_TIME
"""As `order_by`: the event time is the version, as it is for `--keep latest` with no `--order-by`."""

Gap = tuple[str, Path]
"""A column, and where in it a change lacks a value."""

_IF_EXACT: Final = """. If this table was written with exact numbers, say so and start again: \
UPDATE <table>_dedup_versions SET version = '{"exact_numbers":"True"}' WHERE length(key_hash) = 1"""
_sorted_json: Final = msgspec.json.Encoder(order="sorted").encode


class SinkRow(NamedTuple):
    key: bytes
    """The key's encoding."""
    event_time: int
    values: Values
    """Those of the typed columns, or the whole record."""
    version: bytes = b""
    stamp: bytes = b""
    """The version, a zero byte, and 8 bytes each of a digest of the values and of the record."""
    is_delete: bool = False
    gaps: Sequence[Gap] = ()

    @property
    def size(self) -> int:
        return sum([len(v) for v in self.values if type(v) is str or type(v) is bytes])

    def conflicts_with(self, stamp: bytes) -> bool:
        """Whether that has the same version, and both another row and another record."""
        own = self.stamp
        return stamp.startswith(own[:-16]) and stamp[-16:-8] != own[-16:-8] and stamp[-8:] != own[-8:]


class RowMaker:
    """The settings are those of `WriteToSql`. `reading` are those that `Settings.of` takes as they are."""

    def __init__(
        self,
        key: Selector | None,
        *,
        value: Function | None = None,
        columns: ColumnSettings | None = None,
        key_columns: str | Sequence[str] | None = None,
        order_by: OrderBy | Order | None = None,
        delete_when: Field | Function | None = None,
        **reading: Any,
    ) -> None:
        check_function(value, "value", 'lambda event: event["body"]')
        if columns is not None and value is not None:
            raise SettingError("give $value (to store one blob) or $columns, not both")
        for setting, given in (("order_by", order_by), ("key_columns", key_columns)):
            if reading.get("lifetime") is not None and given is not None:
                raise SettingError(f"${setting} keeps one row a key, and $lifetime several: give one of them")
        if delete_when is not None:
            check_delete_when(delete_when)
            if order_by is None:
                raise SettingError("$delete_when needs $order_by, or a replay would bring deleted rows back")
        self._value, self.delete_when = value, delete_when
        self.allows_text = bool(reading.get("text_versions"))
        self.columns = read_columns(columns, key_columns, reading, order_by is not None)
        self._names = [column.name for column in self.columns] or ["record"]
        if reading.get("event_time") is None and any(column.times for column in self.columns):
            reading |= dict.fromkeys(TIME_SETTINGS)
        # The side table must know a row by what the table knows it by.
        if keyed := sorted((column for column in self.columns if column.is_key), key=lambda each: each.name):
            reading["ignore"] = None if key is CONTENT and order_by is None else reading.get("ignore")
            key = partial(_read_all, keyed)
        if key is None:
            raise SettingTypeError("give $key, or $key_columns")
        settings = Settings.of(
            key,
            max_future=None,
            keeps_latest=order_by is not None,
            order_by=None if order_by is BY_EVENT_TIME else order_by,
            finds_conflicts=bool(reading.get("ignore")),
            **reading,
        )
        if keyed and order_by is not BY_EVENT_TIME:  # No time is stored.
            settings = replace(settings, times=Settings().times)
        self.settings = settings
        assert settings.keys is not None
        described = settings.describe()
        self.key = ", ".join(f"{column.name}:{column.kind.__name__}" for column in keyed) or described["key"]
        self.order = described.get("order_by")
        self.description = (
            f"key {self.key}"
            + f" less {described['ignore']}" * (key is CONTENT)
            + ", with a lifetime" * (settings.rules.lifetime is not None)
            + f", ordered by {self.order}" * (self.order is not None)
        )

    def continue_from(self, stored: Mapping[str, str] | None) -> dict[str, str]:
        """Reads records from now on as a table with this reading has them. Returns the reading to store."""
        settings = self.settings
        if stored is not None:
            settings = settings.continuing(stored, settings.describe_reading())
        self._extractor, self._rounds = Extractor(settings), settings.edition is Edition.OLDER_ROUNDED
        return settings.describe_reading()

    def make(self, element: Any, timestamp: int) -> SinkRow:
        """`timestamp`, in microseconds, stands in for a missing `event_time` setting. Raises BadRecord."""
        parse = self.settings.parse
        record = element if parse is None else parse_record(parse, element)
        try:
            read = self._extractor.read_one(record, LATEST)
        except Doubtful as error:
            if self._rounds and has_long_numbers(record):
                raise Doubtful(error.reason, error.message + _IF_EXACT) from None
            raise
        time = timestamp if read.time == NEVER else read.time
        deletes = self.delete_when is not None and is_delete(record, self.delete_when)
        values = [column.read(record) if column.is_key or not deletes else None for column in self.columns]
        values = values or [None if deletes else self._blob(element)]
        if self.order is None:
            return SinkRow(read.key, time, tuple(values))
        version = read.version or time_version(time)
        own = content = xxh3_64_digest(b"" if deletes else msgspec.msgpack.encode(values))
        if read.digest:
            content = read.digest.to_bytes(8, "big", signed=True)
        else:  # With nothing to ignore, this tells a replay in a tenth of the time.
            with suppress(TypeError, ValueError, RecursionError):
                content = xxh3_64_digest(_sorted_json(record))
        gaps = []
        for place, value in enumerate(values):
            if (type(value) is str or type(value) is bytes) and len(value) >= len(MARK):
                paths = find_gaps(value)
                gaps += [(self._names[place], path) for path in paths]
                values[place] = None if () in paths else value
        return SinkRow(read.key, time, tuple(values), version, version + b"\0" + own + content, deletes, gaps)

    def _blob(self, element: Any) -> bytes:
        try:
            return record_bytes(element if self._value is None else call(self._value, element))
        except Exception as error:
            raise as_bad_record(error, "unencodable", "the record can't be stored") from error


def _read_all(columns: Sequence[Column], record: Any) -> list[Any]:
    return [column.read(record) for column in columns]
