"""Reading keys and times from an Arrow record batch. A row is read as a mapping of its columns."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.records.arrow_values import UNCONVERTIBLE, python_values
from dedup_transforms.core.records.expression import Expression
from dedup_transforms.core.records.fields import MISSING, Field, get_field
from dedup_transforms.core.records.keys import CONTENT
from dedup_transforms.core.records.parsed import Column
from dedup_transforms.core.records.reading import parse_record
from dedup_transforms.core.records.spans import Spans
from dedup_transforms.core.settings import Settings


class ArrowRows:
    """Raises SettingError if an expression reads a column that the batch lacks."""

    def __init__(self, batch: pa.RecordBatch, settings: Settings) -> None:
        if settings.parse is None:
            _check_columns(batch.schema, settings.selectors)
        self._batch, self._columns, self._parse = batch, _PythonColumns(batch), settings.parse
        self._has_local_times = settings.times.times.zone is not None
        self._dicts = self._columns.as_dicts() if CONTENT in settings.selectors and not self._parse else []

    def __len__(self) -> int:
        return int(self._batch.num_rows)

    def column(self, name: Field) -> Column | None:
        if self._parse is not None or not isinstance(name, str) or self._columns.names.count(name) != 1:
            return None
        values = self._batch.column(name)
        if pa.types.is_dictionary(values.type):
            with suppress(*UNCONVERTIBLE):
                values = values.dictionary_decode()
        kind = values.type
        is_number = pa.types.is_integer(kind) or pa.types.is_float64(kind)
        is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
        is_instant = pa.types.is_timestamp(kind) and not (self._has_local_times and kind.tz is None)
        with suppress(*UNCONVERTIBLE):
            if (is_text or is_number or is_instant) and len(values) and not values.null_count:
                return _as_spans(values) if is_text else _as_numpy(values)
            if is_instant:
                return np.asarray(values.to_numpy(zero_copy_only=False))
        return None if pa.types.is_timestamp(kind) else self._columns[name]

    def record(self, position: int) -> Any:
        row = self._dicts[position] if self._dicts else _Row(self._columns, position)
        return row if self._parse is None else parse_record(self._parse, row)


def read_rows(batch: pa.RecordBatch) -> list[Mapping[str, Any]]:
    """Reading a cell that Python can't hold raises ValueError."""
    columns = _PythonColumns(batch)
    return [_Row(columns, position) for position in range(batch.num_rows)]


def has_column(schema: pa.Schema, name: str) -> bool:
    """Whether a field name can find anything in rows of this schema."""
    row = pa.struct(schema)
    return get_field(_members(row), name) is not MISSING or _leads_into_collection(row, name)


def _as_numpy(array: pa.Array) -> NDArray[Any]:
    """Arrow's own `to_numpy` imports pandas, which takes as long as reading half a million rows."""
    kind = array.type
    dtype = f"datetime64[{kind.unit}]" if pa.types.is_timestamp(kind) else str(kind)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def _as_spans(array: pa.Array) -> Spans:
    array.validate(full=True)  # that it is UTF-8
    _, offsets, data = array.buffers()
    dtype = np.int64 if pa.types.is_large_string(array.type) else np.int32
    bounds = np.frombuffer(offsets, dtype, array.offset + len(array) + 1)[array.offset :].astype(np.int64)
    codes = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]
    return Spans(codes, bounds[:-1] - bounds[0], bounds[1:] - bounds[0])


def _members(kind: Any) -> Any:
    return {field.name: _members(field.type) for field in kind} if pa.types.is_struct(kind) else None


def _leads_into_collection(kind: Any, path: str) -> bool:
    """Only the rows can tell what a list or a map holds. Arrow infers no members where all are null."""
    if not pa.types.is_struct(kind):
        return bool(pa.types.is_nested(kind) or pa.types.is_null(kind))
    return any(
        _leads_into_collection(field.type, path.removeprefix(f"{field.name}."))
        for field in kind
        if path.startswith(f"{field.name}.")
    )


def _check_columns(schema: pa.Schema, sources: tuple[object, ...]) -> None:
    """A misspelt column would be null, and a default for it would then merge keys."""
    for source in sources:
        for name in source.fields if isinstance(source, Expression) else ():
            if not has_column(schema, name):
                raise SettingError(
                    "$source reads the column $name, which the table lacks; its columns are $names",
                    source=repr(source),
                    name=brief(name),
                    names=", ".join(map(brief, schema.names)),
                )


class _PythonColumns(dict[Field, list[Any]]):
    """Turns each column into Python values when it is first needed."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self.names: list[str] = batch.schema.names

    def __missing__(self, name: Field) -> list[Any]:
        if name not in self.names:
            raise KeyError(name)
        if self.names.count(name) > 1:
            self[name] = [ValueError("another column has the same name")] * self.batch.num_rows
        else:
            self[name] = python_values(self.batch.column(name))
        return self[name]

    def as_dicts(self) -> list[dict[str, Any]]:
        """The rows, whose content is read in bulk. None of them, if a cell can't be read."""
        columns = [self[name] for name in self.names]
        if any(issubclass(kind, Exception) for column in columns for kind in set(map(type, column))):
            return []
        return [dict(zip(self.names, row, strict=True)) for row in zip(*columns, strict=True)]


class _Row(Mapping[str, Any]):
    def __init__(self, columns: _PythonColumns, position: int) -> None:
        self._columns = columns
        self._position = position

    def __getitem__(self, name: str) -> Any:
        value = self._columns[name][self._position]
        if isinstance(value, Exception):
            raise ValueError(f"the column {name!r} can't be read: {value}")
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.names)

    def __len__(self) -> int:
        return len(self._columns.names)
