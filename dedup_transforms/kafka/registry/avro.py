"""Avro values of one schema, read many in a call."""

import io
import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Final

import fastavro
from fastavro.read import LOGICAL_READERS

from dedup_transforms.core.records.keys import TextUUID
from dedup_transforms.core.records.parsed import Parsed, Values
from dedup_transforms.formats.avro import encode, lenient
from dedup_transforms.kafka.records import holds_events, misfit, several_events

_AT_ONCE: Final = 256
# A call costs more than a value, so values are joined as a map. No value can hold these keys, and so they
# all come out only if each value ends where its bytes do.
_KEYS: Final = [f"{number:02x}{secrets.token_urlsafe(8)}" for number in range(_AT_ONCE)]
_ENCODED_KEYS: Final = [encode("string", key) for key in _KEYS]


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
        named: dict[str, Any] = {}
        for text in (*referenced.values(), schema):
            # fastavro parses anything but a record anew in each call.
            fields = [
                {
                    "name": "all",
                    "type": {"type": "map", "values": json.loads(text, object_hook=_with_our_types)},
                }
            ]
            self._schema = fastavro.parse_schema(
                {"type": "record", "name": "dedup_transforms.Values", "fields": fields}, named
            )

    def __call__(self, values: Sequence[bytes], _: object = None) -> Parsed:
        records: list[Any] = []
        for start in range(0, len(values), _AT_ONCE):
            some = values[start : start + _AT_ONCE]
            records += self._decode(some) or [(self._decode([value]) or [misfit()])[0] for value in some]
        if list in set(map(type, records)):
            records = [several_events() if holds_events(record) else record for record in records]
        return Values(records)

    def _decode(self, values: Sequence[bytes]) -> list[Any] | None:
        pairs = chain.from_iterable(zip(_ENCODED_KEYS, values, strict=False))
        source = io.BytesIO(b"".join([encode("long", len(values)), *pairs, b"\0"]))
        with suppress(Exception):  # fastavro has no error of its own for damage
            found: Any = fastavro.schemaless_reader(source, self._schema, None)
            if list(found["all"]) == _KEYS[: len(values)] and not source.read(1):
                return list(found["all"].values())
        return None
