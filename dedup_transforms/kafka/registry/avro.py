"""Avro values of one schema."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import fastavro
from fastavro.read import LOGICAL_READERS

from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.keys import TextUUID
from dedup_transforms.core.records.parsed import Column, Parsed
from dedup_transforms.formats.avro import lenient
from dedup_transforms.kafka.records import holds_events, misfit, several_events
from dedup_transforms.kafka.registry.avro_columns import Skim


def _read_uuid(value: str | bytes, *_: object) -> Any:
    with suppress(ValueError):
        return TextUUID(value) if isinstance(value, str) else TextUUID(bytes=value)
    return value


LOGICAL_READERS.update(dict.fromkeys(("string-text-uuid", "fixed-text-uuid"), _read_uuid))


def _with_our_types(kind: dict[str, Any]) -> dict[str, Any]:
    kind.pop("default", None)  # reading needs none, and registries take some that fastavro refuses
    return kind | {"logicalType": "text-uuid"} if kind.get("logicalType") == "uuid" else lenient(kind)


class AvroDecoder:
    def __init__(self, schema: str, referenced: Mapping[str, str]) -> None:
        self.named: dict[str, Any] = {}
        for text in (*referenced.values(), schema):
            # fastavro parses anything but a record anew in each call.
            fields = [{"name": "value", "type": json.loads(text, object_hook=_with_our_types)}]
            wrapper = {"type": "record", "name": "Wrapper__", "fields": fields}
            self.wrapper: Any = fastavro.parse_schema(wrapper, self.named)

    def __call__(self, values: Sequence[bytes], start: int, fields: tuple[str, ...] | None) -> Parsed:
        return _Records(self, values, start, fields or ())


class _Records:
    def __init__(
        self, decoder: AvroDecoder, values: Sequence[bytes], start: int, fields: tuple[str, ...]
    ) -> None:
        self._decoder, self._values, self._start, self._fields = decoder, values, start, fields

    def __len__(self) -> int:
        return len(self._values)

    def column(self, name: Field) -> Column | None:
        return self._skim.column(name) if isinstance(name, str) and name in self._fields else None

    def record(self, position: int) -> Any:
        source = io.BytesIO(self._values[position][self._start :])
        try:
            found: Any = fastavro.schemaless_reader(
                source, self._decoder.wrapper, None, handle_unicode_errors="surrogateescape"
            )
        except Exception:  # fastavro has no error of its own for damage
            raise misfit() from None
        if source.read(1):
            raise misfit()
        if holds_events(found["value"]):
            raise several_events()
        return found["value"]

    @cached_property
    def _skim(self) -> Skim:
        kind = self._decoder.wrapper["fields"][0]["type"]
        return Skim(kind, self._decoder.named, self._values, self._start, self._fields)
