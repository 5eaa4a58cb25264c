"""Parquet, read and judged in Arrow batches, and written back with its schema."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import IO, Any, ClassVar, Final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dedup_transforms.core.errors import brief
from dedup_transforms.core.records.arrow import ArrowRows, has_column, read_rows
from dedup_transforms.core.records.arrow_rows import take_rows
from dedup_transforms.core.settings import Settings
from dedup_transforms.formats.archives import COMPRESSED
from dedup_transforms.formats.background import Background
from dedup_transforms.formats.blocks import (
    FRACTIONS,
    INTEGERS,
    Block,
    Converter,
    Fields,
    Folders,
    Layout,
    Reader,
    ReadOptions,
    Records,
)
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.header import show_names

_KINDS: Final = {
    "u?int": INTEGERS,
    **dict(zip(("double", "float|halffloat", "decimal"), FRACTIONS, strict=True)),
    r"(large_|fixed_size_)?(string|binary)": "text",
    "timestamp": "times",
    "date": "dates",
    "time": "times of day",
    "duration": "durations",
    "bool": "booleans",
}
_ROW_GROUP_BYTES: Final = 16 << 20
_MOST_BATCH_ROWS: Final = 16_384
_WORST_BATCH_CHUNKS: Final = 16

_open_file = partial(pq.ParquetFile, buffer_size=64 << 10, pre_buffer=False, page_checksum_verification=True)


def read_parquet(name: str, raw: io.BufferedReader, options: ReadOptions, chunk_bytes: int) -> Reader:
    if not raw.seekable():
        raise FileError(f"{name}: Parquet keeps its index at the end, so it must be a file, not a pipe")
    if name.lower().endswith(COMPRESSED) and raw.peek(4)[:4] != b"PAR1":
        raise FileError(f"{name}: Parquet keeps its index at the end, so it must be unpacked first")
    try:
        file = _open(name, raw)
    except (pa.ArrowException, OSError) as error:
        raise FileError(f"{name} is cut off, damaged or not Parquet: {error}") from error
    schema = file.schema_arrow
    folders = tuple(pair for pair in options.folders if pair[0] not in schema.names)
    for column, _ in folders:
        schema = schema.append(pa.field(column, pa.string()))
    for field in options.fields:
        if not has_column(schema, field):
            raise FileError(
                f"{name} has no column {brief(field)}; its columns are {show_names(schema.names)}"
            )
    layout = _ParquetLayout(".parquet", "Parquet", columns=tuple(schema.names), schema=schema)
    return Reader(layout, _blocks(name, _batches(raw, file, chunk_bytes), folders))


def _open(name: str, raw: io.BufferedReader) -> Any:
    """Spark's and Hive's 96-bit times fit no Arrow type: nanoseconds wrap round outside 1677 to 2262."""
    fine = _open_file(raw)
    wide = [column.path for column in fine.schema if column.physical_type == "INT96"]
    if not wide:
        return fine
    coarse = _open_file(raw, coerce_int96_timestamp_unit="us")
    has_nanos = is_far = False
    for group in range(fine.num_row_groups):
        nanos, micros = (file.read_row_group(group, wide, use_threads=False) for file in (fine, coarse))
        has_nanos = has_nanos or not micros.cast(nanos.schema, safe=False).equals(nanos)
        try:
            micros.cast(nanos.schema)
        except pa.ArrowInvalid:
            is_far = True
    if has_nanos and is_far:
        raise FileError(
            f"{name} has times with nanoseconds, and times outside the years 1677 to 2262, in"
            f" {show_names(wide)}. No output could hold both: write it again with microseconds"
        )
    return fine if has_nanos else coarse


def _batches(raw: io.BufferedReader, file: Any, chunk_bytes: int) -> Iterator[Any]:
    # Arrow can't read a nested dictionary in a batch that spans row groups.
    return (
        batch
        for group in range(file.num_row_groups)
        for batch in file.iter_batches(
            _batch_rows(raw, file, group, chunk_bytes), row_groups=[group], use_threads=False
        )
    )


def _batch_rows(raw: io.BufferedReader, file: Any, at: int, chunk_bytes: int) -> int:
    """Parquet stores a value that repeats only once, so a row group's size says little of its rows'."""
    group, budget, decoded = file.metadata.row_group(at), _WORST_BATCH_CHUNKS * chunk_bytes, 1
    rows = min(1 + 4 * chunk_bytes * group.num_rows // max(group.total_byte_size, 1), _MOST_BATCH_ROWS)
    for place, leaf in enumerate(file.schema):
        column, width = group.column(place), max(leaf.length, 8)
        if leaf.physical_type == "BYTE_ARRAY":
            width = column.total_uncompressed_size
            if width * column.num_values > budget // group.num_columns:  # or it can't matter
                width = _longest_repeated(raw, file, at, column, rows)
        decoded += column.num_values * width
    return int(min(rows, 1 + budget * group.num_rows // decoded))


def _longest_repeated(raw: io.BufferedReader, file: Any, group: int, column: Any, rows: int) -> int:
    """The longest value of a column's dictionary, or of its first values if each is stored as a change."""
    paths, is_delta = [column.path_in_schema], "DELTA_BYTE_ARRAY" in column.encodings
    if not is_delta and not any("DICTIONARY" in name for name in column.encodings):
        return 0
    probe = _open_file(raw, metadata=file.metadata, read_dictionary=None if is_delta else paths)
    batches = probe.iter_batches(16 if is_delta else min(rows, 256), [group], paths, use_threads=False)
    return next(filter(None, (max(map(_longest, batch.columns)) for batch in batches)), 0)


def _longest(array: Any) -> int:
    if isinstance(array, pa.DictionaryArray | pa.ExtensionArray):
        return _longest(array.dictionary if pa.types.is_dictionary(array.type) else array.storage)
    if array.type.num_fields:
        return max(map(_longest, array.flatten() if pa.types.is_struct(array.type) else [array.values]))
    if pa.types.is_decimal(array.type):
        return int(array.type.byte_width)
    return pc.max(pc.binary_length(array.cast(pa.large_binary()))).as_py() or 0


def _blocks(name: str, batches: Iterator[Any], folders: Folders) -> Iterator[Block]:
    first = 1
    try:
        for batch in batches:
            if folders:
                added = [pa.repeat(pa.scalar(value, pa.string()), len(batch)) for _, value in folders]
                fields = [*batch.schema, *(pa.field(column, pa.string()) for column, _ in folders)]
                schema = pa.schema(fields, batch.schema.metadata)
                batch = pa.RecordBatch.from_arrays([*batch.columns, *added], schema=schema)
            lines = np.arange(first, first + len(batch))
            first += len(batch)
            yield Block(batch, lines, batch.nbytes, partial(_ParquetFields, batch))
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise FileError(f"{name} is damaged after row {first - 1}: {error}") from error


class _ParquetFields(Fields):
    def __init__(self, batch: Any) -> None:
        self._batch = batch

    @cached_property
    def values(self) -> Sequence[Any]:  # type: ignore[override]
        return read_rows(self._batch)

    def __len__(self) -> int:
        return len(self._batch)

    def parsed(self, settings: Settings) -> ArrowRows:
        return ArrowRows(self._batch, settings)


def _kind_of(kind: Any) -> str | None:
    if pa.types.is_dictionary(kind):
        return _kind_of(kind.value_type)
    if pa.types.is_nested(kind) or pa.types.is_null(kind):
        return None
    return next((name for pattern, name in _KINDS.items() if re.match(pattern, str(kind))), str(kind))


def _types_in(kind: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A type, and all that it is made of, each with its dotted path. A list's items have the list's."""
    yield path, kind
    for field in map(kind.field, range(kind.num_fields)):
        inner = f"{path}.{field.name}".removeprefix(".") if pa.types.is_struct(kind) else path
        yield from _types_in(field.type, inner)


def _shown(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):  # nanoseconds, or a year that Python's datetime doesn't have
        return getattr(scalar, "value", f"<{scalar.type}>")


@dataclass(frozen=True)
class _ParquetLayout(Layout):
    """A Parquet file can't be cut back and continued, so rows wait as Arrow streams laid end to end."""

    schema: Any = None
    is_text: ClassVar[bool] = False
    is_final: ClassVar[bool] = False

    def nested_columns(self) -> dict[str, list[str]]:
        kinds = _types_in(pa.struct(self.schema))
        return {path: [f.name for f in kind] for path, kind in kinds if path and pa.types.is_struct(kind)}

    def column_kinds(self) -> dict[str, str]:
        return {path: name for path, kind in _types_in(pa.struct(self.schema)) if (name := _kind_of(kind))}

    def widened(self, other: Layout) -> Layout:
        assert isinstance(other, _ParquetLayout)
        if self.keeps(other):
            return self
        try:
            schema = pa.unify_schemas([self.schema, other.schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise ValueError(str(error)) from error
        floats = {path for path, kind in _types_in(pa.struct(schema)) if pa.types.is_floating(kind)}
        for path, kind in chain(*(_types_in(pa.struct(each.schema)) for each in (self, other))):
            if pa.types.is_decimal(kind) and path in floats:  # Arrow would round them, and not say so
                raise ValueError(f"the column {brief(path)} has both decimals and floats")
        shared = set(self.columns) & set(other.columns)
        # The metadata is left behind, since pandas and Spark would go by the old schema that it holds.
        schema = pa.schema([field if field.name in shared else field.with_nullable(True) for field in schema])
        return replace(self, columns=tuple(schema.names), schema=schema)

    def keeps(self, other: Layout) -> bool:
        return isinstance(other, _ParquetLayout) and bool(self.schema.equals(other.schema))

    def adopt(self, block: Block, source: Layout) -> Block:
        batch, arrays = block.records, []
        for field in self.schema:
            try:
                there = field.name in source.columns
                arrays.append(
                    batch.column(field.name).cast(field.type) if there else pa.nulls(len(batch), field.type)
                )
            except pa.ArrowException as error:
                raise FileError(
                    f"the inputs' column {brief(field.name)} has no type that holds all of it: {error}"
                ) from error
        batch = pa.RecordBatch.from_arrays(arrays, schema=self.schema)
        return Block(batch, block.lines, batch.nbytes, partial(_ParquetFields, batch))

    def join(self, parts: Sequence[Records]) -> Records:
        try:
            return pa.Table.from_batches(parts).combine_chunks().to_batches()[0]
        except pa.ArrowException as error:  # such as more categories than a dictionary's index can number
            raise FileError(f"the inputs' rows can't be merged under one schema: {error}") from error

    def take(self, records: Records, positions: NDArray[np.intp]) -> Records:
        return take_rows(records, positions)

    def render(self, records: Records) -> bytes:
        sink = io.BytesIO()
        with pa.ipc.new_stream(sink, records.schema) as stream:
            stream.write_batch(records)
        return sink.getvalue()

    def show(self, records: Records, position: int) -> str:
        row = {name: _shown(records.column(at)[position]) for at, name in enumerate(records.schema.names)}
        return json.dumps(row, default=str, ensure_ascii=False)

    def convert(self, rendered: IO[bytes], target: IO[bytes]) -> None:
        end = rendered.seek(0, io.SEEK_END)
        rendered.seek(0)
        with closing(_RowGroups(self.schema, target)) as groups:
            while (start := rendered.tell()) < end:
                table = pa.ipc.open_stream(rendered).read_all()
                groups.add_table(table, rendered.tell() - start)
            groups.finish()

    def converter(self) -> Callable[[IO[bytes]], Converter]:
        return partial(_RowGroups, self.schema)


class _RowGroups:
    """Writes a row group in the background, while the next one fills."""

    def __init__(self, schema: Any, target: IO[bytes]) -> None:
        self._schema = schema
        self._writer = pq.ParquetWriter(target, schema)
        self._background = Background()
        self._tables: list[Any] = []
        self._size = 0

    def add(self, rendered: bytes) -> None:
        self.add_table(pa.ipc.open_stream(rendered).read_all(), len(rendered))

    def add_table(self, table: Any, size: int) -> None:
        self._tables.append(table.cast(self._schema))
        self._size += size
        if self._size >= _ROW_GROUP_BYTES:
            self._background.start(partial(self._writer.write_table, pa.concat_tables(self._tables)))
            self._tables, self._size = [], 0

    def finish(self) -> None:
        self._background.wait()
        if self._tables:
            self._writer.write_table(pa.concat_tables(self._tables))
        self._writer.close()

    def close(self) -> None:
        self._background.close()
        with suppress(pa.ArrowException, OSError):  # which `finish` has raised already, if it matters
            self._writer.close()
        self._writer.is_open = False  # or it would try again when it is collected
