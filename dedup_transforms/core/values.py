"""Users' keys and labels as JSON for snapshots, such that what is read back equals what was written.

ASCII text, small integers, booleans and None stand for themselves. The rest is `[type, content]`.
"""

import json
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final
from uuid import UUID

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import MICROSECOND
from dedup_transforms.core.snapshot import check_settings, seal, unseal

_SCALARS: Final[dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]]] = {
    str: (
        lambda text: text.encode("utf-8", "surrogatepass").hex(),
        lambda digits: bytes.fromhex(digits).decode("utf-8", "surrogatepass"),
    ),
    bytes: (bytes.hex, bytes.fromhex),
    int: (hex, lambda digits: int(digits, 16)),
    float: (float.hex, float.fromhex),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda length: length // MICROSECOND, lambda micros: micros * MICROSECOND),
}
_READERS: Final = {kind.__name__: read for kind, (_, read) in _SCALARS.items()}
_COLLECTIONS: Final = {kind.__name__: kind for kind in (tuple, list, frozenset, dict)}


def dump_value(value: Any) -> Any:
    """Raises TypeError, naming the type, for a value that could not be restored."""
    kind: Any = type(value)
    if (kind is str and value.isascii()) or (kind is int and abs(value) < 2**53):
        return value
    if value is None or kind is bool:
        return value
    if isinstance(value, tuple) and kind.__eq__ is tuple.__eq__:
        kind = tuple  # a named tuple equals the plain one
    if kind in _COLLECTIONS.values():
        return [kind.__name__, [dump_value(part) for part in (value.items() if kind is dict else value)]]
    if kind not in _SCALARS:
        raise TypeError(
            f"a snapshot can't hold a value of the type {kind.__qualname__}:"
            f" use {', '.join([*_READERS, *_COLLECTIONS])}, bool or None"
        )
    write, read = _SCALARS[kind]
    if read(write(value)) != value:
        raise TypeError(f"a snapshot can't hold the {kind.__name__} {brief(value)}: no copy of it equals it")
    return [kind.__name__, write(value)]


def load_value(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    name, content = stored
    return _COLLECTIONS[name](map(load_value, content)) if name in _COLLECTIONS else _READERS[name](content)


def seal_state(kind: str, version: int, settings: dict[str, str], state: Any, packed: bytes = b"") -> bytes:
    """A snapshot whose body is one line of JSON, and then any packed arrays."""
    line = json.dumps({"settings": settings, "state": state}, separators=(",", ":"))
    return seal(kind, version, line.encode() + b"\n" + packed)


def unseal_state(kind: str, version: int, settings: dict[str, str], data: bytes) -> tuple[Any, bytes]:
    """Returns the state and the packed arrays, of this version or an earlier one.

    Raises ValueError for damage, or for other settings.
    """
    line, _, packed = unseal(kind, version, bytes(memoryview(data))).partition(b"\n")
    stored = json.loads(line)
    check_settings(stored["settings"], settings)
    return stored["state"], packed
