"""The key encoding, version 1: which keys are the same. docs/internals/formats.md is its specification.

Stored state depends on every byte of it. Any change needs a new version and a migration.
"""

import enum
import math
import numbers
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, ClassVar, Final
from uuid import UUID

from xxhash import xxh3_128_digest

from dedup_transforms.core.micros import MICROSECOND, datetime_micros, instant_nanos
from dedup_transforms.core.records.fields import ClassName, members
from dedup_transforms.core.records.frames import refuse_frame

KEY_ENCODING_VERSION: Final = 1
TEXT_TAG: Final = b"s"
MAX_DEPTH: Final = 200
# 1e999999999 is eleven characters, and its exact value would not fit in memory.
_MAX_DECIMAL_EXPONENT: Final = 10_000
_REFUSED, _NAMED, _NAMELESS = range(3)  # what becomes of an object with named fields


class Content(enum.Enum):
    CONTENT = "CONTENT"

    def __repr__(self) -> str:
        return self.name


CONTENT: Final = Content.CONTENT
"""As `key` or `compare`: the whole record, whatever the order of its members."""


class LongNumber(Decimal):
    """A JSON number that a float would round."""

    is_in_use: ClassVar[bool] = False
    """Whether this process has made any. Until then, no record need be searched for one."""

    def __init__(self, _: object) -> None:
        LongNumber.is_in_use = True


class SpelledOutFloat(LongNumber):
    """A fraction that is a float's exact value, and is to differ from that float.

    JSON's 0.1 is read as a float, whose value 0.1000000000000000055511151231257827021181583404541015625
    is another JSON number.
    """


class TextUUID(UUID):
    """One that is the same key as its text, since a schema may come to say that a text is a UUID."""


fingerprint: Final = xxh3_128_digest
"""The 16 bytes that stand for an encoded key."""


def encode_key(value: Any) -> bytes:
    """Raises TypeError for a type that the encoding doesn't cover, and ValueError past a limit."""
    return _encode(value, MAX_DEPTH, _REFUSED)


def encode_content(value: Any, class_names: bool = True) -> bytes:
    """As `encode_key`, but an object with named fields counts as a mapping of them."""
    return _encode(value, MAX_DEPTH, _NAMED if class_names else _NAMELESS)


def _encode(value: Any, depth: int, objects: int) -> bytes:
    kind = type(value)
    if kind is str:
        return TEXT_TAG + str.encode(value, "utf-8", "surrogatepass")
    if kind is int:
        return b"i%x" % value
    if kind is float:
        return _encode_fraction(value)
    if kind is not dict and kind is not list and kind is not tuple:
        if (scalar := _encode_scalar(value)) is not None:
            return scalar
        if isinstance(value, enum.Enum):
            return _encode(value.value, depth, objects)
        refuse_frame(value)
        if objects != _REFUSED and (named := members(value)) is not None:
            value = named
    if depth == 0:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    depth -= 1
    if isinstance(value, (list, tuple)):
        return b"l" + _join([_encode(part, depth, objects) for part in value])
    if isinstance(value, Mapping):
        pairs = []
        for name, member in value.items():
            if objects == _NAMELESS and type(member) is ClassName:
                continue
            left, right = _encode(name, depth, objects), _encode(member, depth, objects)
            pairs.append(b"%d:%b%d:%b" % (len(left), left, len(right), right))  # as _join, which is slower
        return b"m" + b"".join(sorted(pairs))
    raise TypeError(f"the type {kind.__qualname__} is not supported: convert it to text, bytes or a number")


def _join(parts: Iterable[bytes]) -> bytes:
    return b"".join([b"%d:%b" % (len(part), part) for part in parts])


def _encode_scalar(value: Any) -> bytes | None:
    if value is None:
        return b"n"
    if isinstance(value, bool):
        return b"t" if value else b"f"
    if isinstance(value, SpelledOutFloat):
        return b"d" + _encode_fraction(value)
    if isinstance(value, float | Decimal):
        return _encode_fraction(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return TEXT_TAG + bytes(value)
    if isinstance(value, str):
        return TEXT_TAG + str.encode(value, "utf-8", "surrogatepass")
    if isinstance(value, numbers.Integral):
        return b"i%x" % int(value)
    if isinstance(value, UUID):
        return TEXT_TAG + str(value).encode() if isinstance(value, TextUUID) else b"u" + value.bytes
    if (nanos := instant_nanos(value)) is not None:
        return b"T%x" % nanos
    if isinstance(value, date):
        return b"D%x" % value.toordinal()
    if isinstance(value, time):
        micros = datetime_micros(datetime.combine(date(1970, 1, 1), value))
        return b"H%x" % (micros * 1000 + getattr(value, "nanosecond", 0))
    if isinstance(value, timedelta):
        return b"P%x" % (value // MICROSECOND * 1000 + getattr(value, "nanoseconds", 0))
    return None


def _encode_fraction(value: float | Decimal) -> bytes:
    if isinstance(value, Decimal) and value.is_finite():
        if abs(value.adjusted()) > _MAX_DECIMAL_EXPONENT:
            raise ValueError(f"a decimal's exponent is beyond {_MAX_DECIMAL_EXPONENT}")
    elif not math.isfinite(value):
        return b"xnan" if math.isnan(value) else b"x+inf" if value > 0 else b"x-inf"
    numerator, denominator = value.as_integer_ratio()
    return b"i%x" % numerator if denominator == 1 else b"r%x/%x" % (numerator, denominator)
