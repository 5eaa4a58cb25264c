"""Protobuf values of one schema, read by its descriptors."""

import base64
import io
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from decimal import Decimal
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any, Final

import confluent_kafka.schema_registry.common.protobuf  # noqa: F401 (it loads the types that are built in)
import numpy as np
from fastavro import schemaless_reader
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError

from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.parsed import Column, Parsed, Values, read_in_groups
from dedup_transforms.kafka.records import misfit

_TIMESTAMP: Final = "google.protobuf.Timestamp"
_MOST_SECONDS: Final = 2**63 // 10**9 - 10
_DEEPEST: Final = 100


def is_built_in(name: str) -> bool:
    """Serializers don't register these files."""
    with suppress(KeyError):
        return name.startswith(("confluent/", "google/")) and bool(
            descriptor_pool.Default().FindFileByName(name)
        )
    return False


class ProtobufDecoder:
    """A schema is a file's descriptor, in base64."""

    def __init__(self, schema: str, referenced: Mapping[str, str]) -> None:
        self._pool, self._referenced = descriptor_pool.DescriptorPool(), {**referenced, "the value's": schema}
        self._file = self._add("the value's")

    def __call__(self, values: Sequence[bytes], start: int, _: object) -> Parsed:
        places = [b"\0" if len(v) > start and not v[start] else _read_place(v[start:])[0] for v in values]
        return read_in_groups(values, places, partial(self._read_alike, start))

    def _add(self, name: str) -> Any:
        if name in self._referenced:
            serialized = base64.b64decode(self._referenced[name])
        else:
            serialized = descriptor_pool.Default().FindFileByName(name).serialized_pb
        file = FileDescriptorProto.FromString(serialized)
        file.name = name
        for needed in file.dependency:
            try:
                self._pool.FindFileByName(needed)
            except KeyError:
                self._add(needed)
        self._pool.Add(file)
        return file

    def _read_alike(self, start: int, place: bytes, values: Sequence[bytes]) -> Parsed:
        names, kinds, (_, indexes) = [self._file.package], self._file.message_type, _read_place(place)
        for index in indexes or [-1]:
            if not 0 <= index < len(kinds):
                raise misfit()
            names, kinds = [*names, kinds[index].name], kinds[index].nested_type
        kind = message_factory.GetMessageClass(
            self._pool.FindMessageTypeByName(".".join(filter(None, names)))
        )
        payloads = list(map(itemgetter(slice(start + len(place), None)), values))
        with suppress(DecodeError):
            return _Messages(list(map(kind.FromString, payloads)))
        return Values.of(payloads, partial(_read_alone, kind))


def _read_place(value: bytes) -> tuple[bytes, list[int]]:
    """The bytes that say which of the file's messages follows, and their indexes, which are Avro's ints."""
    number: Any = partial(schemaless_reader, source := io.BytesIO(value), "int", None)
    with suppress(Exception):
        if 0 <= (count := number()) <= _DEEPEST:
            indexes = [number() for _ in range(count)]
            return value[: source.tell()], indexes or [0]
    return b"", []


def _read_alone(kind: Any, payload: bytes) -> Any:
    try:
        return _plain(kind.FromString(payload))
    except DecodeError:
        raise misfit() from None


class _Messages:
    def __init__(self, messages: list[Any]) -> None:
        self._messages = messages

    def __len__(self) -> int:
        return len(self._messages)

    def column(self, name: Field) -> Column | None:
        """Only of single scalars and times. One that is unset reads as 0, so each 0 is left to `record`."""
        sample = self._messages[0]
        kind = sample.DESCRIPTOR
        for step in name.split(".") if isinstance(name, str) else [""]:
            field = kind and not _is_one_value(kind) and kind.fields_by_name.get(step)
            if not field or field.has_default_value or field.enum_type:
                return None
            kind, sample = field.message_type, getattr(sample, step)
            if isinstance(sample, Sized) and not isinstance(sample, str | bytes):
                return None
        values = list(map(attrgetter(str(name)), self._messages))
        if kind is None:
            return values if all(values) else [value or None for value in values]
        if kind.full_name != _TIMESTAMP:
            return None
        seconds, nanos = (np.fromiter(map(attrgetter(n), values), np.int64) for n in ("seconds", "nanos"))
        fits = (seconds > 0) & (seconds < _MOST_SECONDS) & (nanos >= 0) & (nanos < 10**9)
        times: Column = np.where(fits, (seconds * 10**9 + nanos).view("M8[ns]"), np.datetime64("NaT", "ns"))
        return times

    def record(self, position: int) -> Any:
        try:
            return _plain(self._messages[position])
        except (ValueError, ArithmeticError, RecursionError):
            raise misfit() from None


def _is_one_value(kind: Any) -> bool:
    return (
        kind.full_name in (_TIMESTAMP, "confluent.type.Decimal")
        or kind.file.name == "google/protobuf/wrappers.proto"
    )


def _plain(value: Any) -> Any:
    """A message is a dict of the fields that are set. A Timestamp stays, since it is read as an instant."""
    if not hasattr(value, "ListFields"):
        if isinstance(value, Mapping):
            return {name: _plain(member) for name, member in value.items()}
        return list(map(_plain, value)) if hasattr(value, "extend") else value
    kind = value.DESCRIPTOR
    if not _is_one_value(kind):
        return {field.name: _plain(member) for field, member in value.ListFields()}
    if kind.name == "Decimal":
        sign, digits, _ = Decimal(int.from_bytes(value.value, "big", signed=True)).as_tuple()
        return Decimal((sign, digits, -value.scale))
    return value if kind.name == "Timestamp" else value.value
