"""Reading keys and times from an Arrow record batch. A row is read as a mapping of its columns."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Final, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dedup_transforms.core.columns import Column, Reading, read_columns
from dedup_transforms.core.fields import Field
from dedup_transforms.core.reading import EventTimeReader, Function, KeyReader, parse_record

_UNCONVERTIBLE: Final = (pa.ArrowException, ValueError, OverflowError, KeyError)


def read_batch(
    keys: KeyReader,
    clock: EventTimeReader | None,
    batch: pa.RecordBatch,
    now: int,
    stamps: NDArray[np.int64] | None = None,
    parse: Function | None = None,
) -> Reading:
    columns = _Columns(batch)
    local_times = clock is not None and clock.times.zone is not None

    def column(name: Field) -> Column | None:
        if parse is not None or name not in columns.names:
            return None
        values = batch.column(columns.names.index(name))
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        kind = values.type
        is_number = pa.types.is_integer(kind) or pa.types.is_float64(kind)
        is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
        is_instant = pa.types.is_timestamp(kind) and not (local_times and kind.tz is None)
        # NumPy would turn integers with nulls into floats.
        if is_text or is_instant or (is_number and not values.null_count):
            with suppress(*_UNCONVERTIBLE):
                return np.asarray(values.to_numpy(zero_copy_only=False))
        return None if pa.types.is_timestamp(kind) else columns[name]

    def record(position: int) -> Any:
        row = _Row(columns, position)
        return row if parse is None else parse_record(parse, row)

    return read_columns(keys, clock, batch.num_rows, column, record, now, stamps)


class Timestamp(NamedTuple):
    """An instant finer than a `datetime` can hold. The readers know it by its name, as they do Beam's."""

    nanos: int

    @property
    def micros(self) -> int:
        return self.nanos // 1000


class _Columns(dict[Field, list[Any]]):
    """Turns each column into Python values when it is first needed."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch
        self.names: list[str] = batch.schema.names

    def __missing__(self, name: Field) -> list[Any]:
        if name not in self.names:
            raise KeyError(name)
        array = self.batch.column(self.names.index(name))
        try:
            self[name] = _to_python(array)
        except _UNCONVERTIBLE:
            self[name] = [_cell(array, position) for position in range(len(array))]
        return self[name]


def _cell(array: pa.Array, position: int) -> Any:
    try:
        return _to_python(array.slice(position, 1))[0]
    except _UNCONVERTIBLE as error:
        return error  # raised for the row, if it reads this cell


def _to_python(array: pa.Array) -> list[Any]:
    if not (pa.types.is_timestamp(array.type) and array.type.unit == "ns"):
        return list(array.to_pylist(maps_as_pydicts="strict"))
    coarse = array.cast(pa.timestamp("us", array.type.tz), safe=False).to_pylist()
    exact = array.cast(pa.int64()).to_pylist()
    return [Timestamp(n) if n and n % 1000 else t for t, n in zip(coarse, exact, strict=True)]


class _Row(Mapping[str, Any]):
    def __init__(self, columns: _Columns, position: int) -> None:
        self._columns = columns
        self._position = position

    def __getitem__(self, name: str) -> Any:
        value = self._columns[name][self._position]
        if isinstance(value, Exception):
            raise ValueError(f"the column {name!r} holds a value that Python can't: {value}")
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.names)

    def __len__(self) -> int:
        return len(self._columns.names)
