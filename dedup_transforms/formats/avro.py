"""Avro's container files. A record is written back as the bytes that it was, under the same schema."""

import io
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Final

import fastavro
from fastavro.read import LOGICAL_READERS
from xxhash import xxh3_128_digest

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import number_micros
from dedup_transforms.core.records.far_times import Timestamp
from dedup_transforms.formats.blocks import (
    FRACTIONS,
    INTEGERS,
    Block,
    Fields,
    Layout,
    Reader,
    ReadOptions,
    Records,
    plain_text,
    text_block,
)
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.header import show_names

_PRIMITIVES: Final = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_METADATA: Final = {"type": "map", "values": "bytes"}
_MAGIC: Final = b"Obj\x01"
_KINDS: Final = {
    **dict.fromkeys(("int", "long"), INTEGERS),
    **dict(zip(("double", "float", "decimal"), FRACTIONS, strict=True)),
    **dict.fromkeys(("string", "bytes", "fixed", "enum"), "text"),
    **{"timestamp": "times", "date": "dates", "time": "times of day", "boolean": "booleans", "uuid": "UUIDs"},
}
_TIME_UNITS: Final = {"date": "days", "timestamp-millis": "ms", "timestamp-micros": "us"}


def _read_leniently(read: Callable[..., Any], value: Any, schema: Any, reader_schema: Any) -> Any:
    """A value that Python has no object for must not cost the file, or even its record."""
    try:
        return read(value, schema, reader_schema)
    except (ValueError, ArithmeticError, KeyError):  # the last for a decimal with no precision
        unit = _TIME_UNITS.get(schema["logicalType"].removeprefix("lenient-").removeprefix("local-"))
        return Timestamp(number_micros(value, unit)) if unit else value


# Under names of their own, so that other users of fastavro are left alone.
LOGICAL_READERS.update(
    {
        name.replace("-", "-lenient-", 1): partial(_read_leniently, read)
        for name, read in LOGICAL_READERS.items()
    }
)


def lenient(kind: dict[str, Any]) -> dict[str, Any]:
    return kind | {"logicalType": f"lenient-{kind['logicalType']}"} if "logicalType" in kind else kind


class _WithHead:
    """The rest of a file, after another header."""

    def __init__(self, head: bytes, raw: io.BufferedReader) -> None:
        self._head, self._raw, self.tell = io.BytesIO(head), raw, raw.tell

    def read(self, size: int) -> bytes:
        return self._head.read(size) or self._raw.read(size)


def read_avro(name: str, raw: io.BufferedReader, options: ReadOptions) -> Reader:
    if not raw.seekable():
        raise FileError(f"{name}: Avro must be a file, not a pipe")
    try:
        if raw.read(4) != _MAGIC:
            raise ValueError("it does not start as Avro does; if it is compressed, unpack it first")
        metadata: Any = fastavro.schemaless_reader(raw, _METADATA, None)
        schema: Any = json.loads(metadata["avro.schema"])
        # fastavro takes all metadata for text, so it is shown only what it needs.
        needed = {
            "avro.schema": json.dumps(json.loads(metadata["avro.schema"], object_hook=lenient)).encode(),
            "avro.codec": metadata.get("avro.codec", b"null"),
        }
        source: Any = _WithHead(_MAGIC + _encode(_METADATA, needed), raw)
        file = fastavro.block_reader(source, return_record_name=True, return_record_name_override=True)
    except MemoryError:
        raise
    except Exception as error:  # fastavro has no error of its own for damage
        raise FileError(f"{name} is cut off, damaged or not Avro: {error}") from error
    columns = tuple(each["name"] for each in schema.get("fields", ())) if isinstance(schema, dict) else ()
    for wanted in options.fields:
        if columns and wanted.partition(".")[0] not in columns:
            raise FileError(f"{name} has no field {brief(wanted)}; its fields are {show_names(columns)}")
    spelling = json.dumps(schema, sort_keys=True)
    marker = xxh3_128_digest(spelling.encode())  # not random, so that a resumed run writes the same bytes
    head = _MAGIC + _encode(_METADATA, metadata | {"avro.codec": b"null"}) + marker
    shape = f"Avro with the schema {spelling}"
    layout = _AvroLayout(".avro", shape, head, columns=columns, marker=marker, schema=file.writer_schema)
    return Reader(layout, _blocks(name, raw, file))


def _blocks(name: str, raw: io.BufferedReader, file: Any) -> Iterator[Block]:
    unions = (kind for _, kind in _types_in(file.writer_schema) if isinstance(kind, list))
    has_choices = any(sum(map(_may_be_record, union)) > 1 for union in unions)
    first, end = 1, raw.tell()
    try:
        for block in file:
            data, start, end = block.bytes_.getvalue(), 0, raw.tell()
            values, raws = [], []
            for value in block:
                values.append(_with_record_names(value) if has_choices else value)
                raws.append(data[start : (start := block.bytes_.tell())])
            if start != len(data):
                raise ValueError("a block holds more than its records")
            if raws:
                yield text_block(raws, range(first, first + len(raws)), partial(Fields, values))
            first += len(raws)
        if raw.tell() != end:  # which fastavro takes for the file's end
            raise EOFError("it ends at the start of a block")
    except MemoryError:
        raise
    except Exception as error:
        raise FileError(
            f"{name} is cut off, damaged or unreadable after record {first - 1}: {error}"
        ) from error


def _types_in(kind: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A type, and all that it defines, each with its dotted path. An array's items have the array's."""
    yield path, kind
    if isinstance(kind, list):
        for branch in kind:
            yield from _types_in(branch, path)
    elif isinstance(kind, dict):
        for member in kind.get("fields", ()):
            yield from _types_in(member["type"], f"{path}.{member['name']}".removeprefix("."))
        if inner := kind.get("items", kind.get("values")):
            yield from _types_in(inner, path)


def _may_be_record(kind: Any) -> bool:
    return "fields" in kind if isinstance(kind, dict) else kind not in _PRIMITIVES


def _with_record_names(value: Any) -> Any:
    """fastavro pairs a union's record with its name. It goes where `members` puts that of a class."""
    if isinstance(value, tuple):
        name, chosen = value
        return {**_with_record_names(chosen), None: name} if isinstance(chosen, dict) else chosen
    if isinstance(value, dict):
        return {name: _with_record_names(member) for name, member in value.items()}
    return list(map(_with_record_names, value)) if isinstance(value, list) else value


def _encode(schema: Any, value: Any) -> bytes:
    sink = io.BytesIO()
    fastavro.schemaless_writer(sink, schema, value)
    return sink.getvalue()


@dataclass(frozen=True)
class _AvroLayout(Layout):
    marker: bytes = b""
    schema: Any = field(default=None, compare=False)
    is_text: ClassVar[bool] = False

    def nested_columns(self) -> dict[str, list[str]]:
        records = [(path, kind) for path, kind in _types_in(self.schema) if isinstance(kind, dict)]
        records = [(path, kind) for path, kind in records if path and "fields" in kind]
        counts = Counter(path for path, _ in records)
        return {  # a union may gain a kind of record, and the others are then as they were
            path if counts[path] == 1 else f"{path}.{kind['name']}": [each["name"] for each in kind["fields"]]
            for path, kind in records
        }

    def column_kinds(self) -> dict[str, str]:
        found: dict[str, set[str]] = {}
        for path, kind in _types_in(self.schema):
            name = str(kind.get("logicalType", kind["type"]) if isinstance(kind, dict) else kind)
            if own := _KINDS.get(name.removeprefix("lenient-").removeprefix("local-").partition("-")[0]):
                found.setdefault(path, set()).add(own)
        return {path: kinds.pop() for path, kinds in found.items() if len(kinds) == 1}

    def render(self, records: Records) -> bytes:
        return _encode("long", len(records)) + _encode("bytes", b"".join(records.tolist())) + self.marker

    def show(self, records: Records, position: int) -> str:
        value = fastavro.schemaless_reader(io.BytesIO(records[position]), self.schema, None)
        return json.dumps(value, default=plain_text, ensure_ascii=False)
