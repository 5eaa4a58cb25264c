"""Reading keys and times from an Arrow record batch. A row is read as a mapping of its columns."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dedup_transforms.core.columns import Column, Reading, read_columns
from dedup_transforms.core.fields import Field
from dedup_transforms.core.reading import EventTimeReader, Function, KeyReader, parse_record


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
        if parse is not None or name not in batch.schema.names:
            return None
        values = batch.column(batch.schema.names.index(name))
        kind = values.type
        if pa.types.is_timestamp(kind) and local_times and kind.tz is None:
            return list(values.cast(pa.timestamp("us"), safe=False).to_pylist())
        if pa.types.is_dictionary(kind):
            values, kind = values.dictionary_decode(), kind.value_type
        is_number = pa.types.is_integer(kind) or pa.types.is_float64(kind)
        if is_number and values.null_count:
            return columns[name]  # NumPy would turn the integers to floats
        is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
        plain = is_number or is_text or pa.types.is_timestamp(kind)
        return np.asarray(values.to_numpy(zero_copy_only=False)) if plain else None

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
        if pa.types.is_timestamp(array.type) and array.type.unit == "ns":
            coarse = array.cast(pa.timestamp("us", array.type.tz), safe=False).to_pylist()
            exact = array.cast(pa.int64()).to_pylist()
            self[name] = [Timestamp(n) if n and n % 1000 else t for t, n in zip(coarse, exact, strict=True)]
        else:
            self[name] = array.to_pylist()
        return self[name]


class _Row(Mapping[str, Any]):
    def __init__(self, columns: _Columns, position: int) -> None:
        self._columns = columns
        self._position = position

    def __getitem__(self, name: str) -> Any:
        return self._columns[name][self._position]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.names)

    def __len__(self) -> int:
        return len(self._columns.names)
