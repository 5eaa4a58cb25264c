"""Debezium's stand-in for a large value that a change left as it was: finding it, and filling its gap."""

import base64
import hashlib
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

import msgspec

from dedup_transforms.sql.json_text import json_column

Path = tuple[str | None, ...]
"""The members that lead into a JSON value; none for all of it. None is a step that has no name."""

MARK: Final = "__debezium_unavailable_value"
_BYTES: Final = MARK.encode()
_UUID: Final = UUID(bytes=hashlib.md5(_BYTES, usedforsecurity=False).digest(), version=3)
_TEXTS: Final = (MARK, base64.b64encode(_BYTES).decode(), _BYTES.hex(), str(_UUID))
_SIGNS: Final = tuple(text.encode() for text in _TEXTS)
# An array of numbers has one for each letter. Their encodings are many, but they repeat as the letters do.
_REPEATS: Final = list(map(MARK.index, MARK))
_ARRAY_START: Final = re.compile(
    rb"\[\s*(N),\s*\1,\s*N,\s*(N),\s*N,\s*\2,".replace(b"N", rb"(?:[^][{,\s]+|{[^{}]*})")
)
_decode: Final = msgspec.json.Decoder(float_hook=Decimal).decode


def is_unavailable(value: Any) -> bool:
    if isinstance(value, list | tuple):
        if len(value) == len(MARK):
            return list(map(value.index, value)) == _REPEATS
        return len(value) == 1 and is_unavailable(value[0])
    if isinstance(value, dict):  # An hstore, or a union in Avro's JSON
        return len(value) == 1 and any(is_unavailable(value.get(name)) for name in (MARK, "string", "bytes"))
    if isinstance(value, str) and value.startswith('{"' + MARK):  # An hstore as text
        return value.count(MARK) == 2
    return isinstance(value, str | bytes | UUID) and value in (*_TEXTS, _BYTES, _UUID)


def find_gaps(stored: str | bytes) -> list[Path]:
    """Where a column's value has the stand-in. Text that only mentions it has none."""
    data = stored.encode() if isinstance(stored, str) else stored
    if not (any(map(data.__contains__, _SIGNS)) or _ARRAY_START.search(data)):
        return []
    if data in _SIGNS:
        return [()]
    try:
        return list(_gaps(_decode(data), ()))
    except (ValueError, RecursionError):
        return [(None,)] if isinstance(stored, bytes) and _BYTES in data else []


def copy_part(source: Any, target: Any, path: Path) -> Any:
    """Returns `target` with what `source` has at the path. Raises LookupError if either has nothing there."""
    if not path:
        return source
    try:
        wanted = _decode(source)
        whole = parent = _decode(target)
        for name in path[:-1]:
            wanted, parent = wanted[name], parent[name]
        parent[path[-1]] = wanted[path[-1]]
    except (TypeError, ValueError) as error:
        raise LookupError from error
    return json_column(whole) if isinstance(target, str) else json_column(whole).encode()


def _gaps(value: Any, path: Path) -> Iterator[Path]:
    if is_unavailable(value):
        yield path
    elif isinstance(value, dict | list):
        for name, member in value.items() if isinstance(value, dict) else ((None, each) for each in value):
            yield from _gaps(member, (*path, name))
