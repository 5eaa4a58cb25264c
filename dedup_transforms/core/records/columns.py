"""Reading a block of records at once.

Plain text and numbers are read in bulk. Any other value, and every fault, goes to the one-at-a-time readers,
so this file only ever repeats their answer faster. Tests hold it to that.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import reduce
from itertools import repeat
from operator import floordiv, itemgetter, sub
from types import NoneType
from typing import Any, Final

import ciso8601
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import (
    EARLIEST,
    EPOCH,
    LATEST,
    MICROSECOND,
    NAIVE_EPOCH,
    NANOS_PER_UNIT,
    NEVER,
    SECOND,
    epoch_of,
)
from dedup_transforms.core.records.fields import MISSING, Field, Name, without
from dedup_transforms.core.records.key_columns import encode_column, join_columns
from dedup_transforms.core.records.keys import TEXT_TAG, LongNumber, TextUUID, encode_key
from dedup_transforms.core.records.parsed import Column, as_list
from dedup_transforms.core.records.placeholders import find_suspects, is_suspect
from dedup_transforms.core.records.reading import EventTimeReader, KeyReader
from dedup_transforms.core.records.spans import Spans
from dedup_transforms.core.records.times import LOOKALIKES, TimeReader, guess_unit
from dedup_transforms.core.records.versions import VersionReader, encode_instant, time_versions

_NULL: Final = encode_key(None)
_ZEROED: Final = bytes.maketrans(b"123456789", b"0" * 9)


def read_keys(keys: KeyReader | None, count: int, column: Callable[[Field], Column | None]) -> list[bytes]:
    """Gives b"" for each key that is left to the one-at-a-time reader."""
    if keys is None or not (columns := _key_columns(keys, keys.key, column)):
        return [b""] * count
    parts = [_encode_keys(values, not keys.allows_placeholders) for values in columns]
    return parts[0] if len(parts) == 1 else join_columns(parts)


def read_compared(keys: KeyReader, count: int, column: Callable[[Field], Column | None]) -> list[bytes]:
    """The encoding of the fields of `compare`, or b"" as for a key."""
    parts = []
    for values in map(as_list, _key_columns(keys, keys.compare, column)):
        if set(map(type, values)).isdisjoint((NoneType, object)):
            parts.append(encode_column(values))
        else:
            encoded = encode_column(values := [None if value is MISSING else value for value in values])
            parts.append([b"" if v is None else own for v, own in zip(values, encoded, strict=True)])
    return join_columns(parts) if parts else [b""] * count


def read_contents(keys: KeyReader, records: Sequence[Any]) -> list[bytes]:
    """The encoding of whole records, or b"" as for a key."""
    if set(map(type, records)) != {dict}:
        found = iter(read_contents(keys, dicts) if (dicts := [r for r in records if type(r) is dict]) else ())
        return [next(found) if type(record) is dict else b"" for record in records]
    if not any("." in str(name) for name in keys.ignore):
        return encode_column(records, keys.ignore)
    with suppress(Exception):  # the one-at-a-time reader will meet it again, and name it
        return encode_column([reduce(without, keys.ignore, record) for record in records])
    return [b""] * len(records)


def read_versions(reader: VersionReader, count: int, column: Callable[[Field], Column | None]) -> list[bytes]:
    """Gives b"" as for a key."""
    parts = [reader.encode_column(as_list(values)) for values in _named_columns(reader.order_by, column)]
    if len(parts) < 2:
        return parts[0] if parts else [b""] * count
    return [b"".join(row) if all(row) else b"" for row in zip(*parts, strict=True)]


def read_time_versions(reader: TimeReader, values: Column, times: NDArray[np.int64]) -> list[bytes]:
    """The versions, to the nanosecond, of the times that `read_times` made of these values."""
    micros = np.where(times == NEVER, 0, times)
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        return time_versions(micros, values.view(np.int64) % 1000 if values.dtype == "M8[ns]" else 0)
    values = as_list(values)
    if (kinds := set(map(type, values))) == {datetime}:
        return time_versions(micros)
    if kinds == {int}:
        unit = reader.unit or guess_unit(max(max(values), -min(values)))
        if NANOS_PER_UNIT[unit] >= 1000:
            return time_versions(micros)
    if _are_iso(values) and b"0000000" not in " ".join(values).encode(errors="replace").translate(_ZEROED):
        return time_versions(micros)  # no fraction has seven digits
    pairs = zip(values, times.tolist(), strict=True)
    return [b"" if time == NEVER else encode_instant(reader.in_nanos(value, time)) for value, time in pairs]


def _named_columns(names: object, column: Callable[[Field], Column | None]) -> list[Column]:
    """All of them, or none."""
    if not isinstance(names, tuple) or not all(isinstance(name, Name) for name in names):
        return []
    columns = [values for name in names if (values := column(name)) is not None]
    return columns if len(columns) == len(names) else []


def _key_columns(keys: KeyReader, names: Any, column: Callable[[Field], Column | None]) -> list[Column]:
    """None at all where one may hold a record that `keys` refuses."""
    columns = _named_columns(names, column)
    for name, values in zip(names, columns, strict=True) if columns and keys.whole_fields is not None else ():
        is_plain = not isinstance(values, list) or {dict, list}.isdisjoint(map(type, values))
        if not is_plain and name not in (keys.whole_fields or ()):
            return []
    return columns


def _encode_keys(column: Column, is_checked: bool) -> list[bytes]:
    if isinstance(column, Spans):
        return _less_unusable(column, column.encoded(TEXT_TAG), is_checked)
    values = as_list(column)
    if (spans := Spans.of_texts(values)) is not None:
        return _encode_keys(spans, is_checked)
    kinds = set(map(type, values))
    if kinds <= {int}:
        return encode_column(values)
    if kinds <= {bytes, NoneType}:
        values = [value or b"" for value in values] if NoneType in kinds else values
        return _less_unusable(Spans.of_bytes(values), [TEXT_TAG + value for value in values], is_checked)
    encoded = encode_column([value if _is_plain_key(value) else None for value in values])
    return [b"" if key == _NULL or (is_checked and is_suspect(key)) else key for key in encoded]


def _is_plain_key(value: Any) -> bool:
    kind = type(value)
    return kind in (int, TextUUID) or bool((kind is str and value.strip()) or (kind is dict and value))


def _less_unusable(texts: Spans, encoded: list[bytes], is_checked: bool) -> list[bytes]:
    for position in texts.blanks().tolist() + (find_suspects(texts, encoded) if is_checked else []):
        encoded[position] = b""
    return encoded


def read_times(
    time_reader: EventTimeReader, count: int, column: Callable[[Field], Column | None], now: int
) -> NDArray[np.int64]:
    """Gives NEVER for each time that is left to the one-at-a-time reader."""
    values = column(time_reader.event_time) if isinstance(time_reader.event_time, Name) else None
    if values is None or not count:
        return np.full(count, NEVER)
    if isinstance(values, Spans):
        integers = values.integers()
        if integers is not None and (times := _read_numbers(integers, time_reader.times)) is not None:
            return times
        values = values.tolist()
    if isinstance(values, list) and set(map(type, values)) in ({int}, {float}):
        with suppress(OverflowError):
            values = np.fromiter(values, np.int64 if type(values[0]) is int else np.float64, count)
    if isinstance(values, np.ndarray):
        if values.dtype.kind == "M":
            return _read_instants(values)
        if (times := _read_numbers(values, time_reader.times)) is not None:
            return times
        values = values.tolist()
    are_moments = type(values[0]) is datetime and set(map(type, values)) == {datetime}
    if are_moments or (time_reader.times.format is None and _are_iso(values)):
        with suppress(ValueError, TypeError, OverflowError):  # a TypeError if only some have an offset
            moments: list[Any] = values if are_moments else list(map(ciso8601.parse_datetime, values))
            epoch = EPOCH if moments[0].tzinfo or time_reader.times.zone else NAIVE_EPOCH
            distances = map(sub, moments, repeat(epoch))
            return np.fromiter(map(floordiv, distances, repeat(MICROSECOND)), np.int64, count)
    return np.array([_read_plain(value, time_reader.times, now) for value in values], np.int64)


def _are_iso(values: list[Any]) -> bool:
    """Whether all have a date's two hyphens, and so are no numbers."""
    return set(map(type, values)) == {str} and set(map(itemgetter(slice(4, 8, 3)), values)) == {"--"}


def _read_instants(instants: NDArray[Any]) -> NDArray[np.int64]:
    seconds = instants.astype("datetime64[s]").astype(np.int64)  # the unit with the widest range
    in_range = (seconds >= EARLIEST // SECOND) & (seconds <= LATEST // SECOND)
    times = np.full(len(instants), NEVER)
    times[in_range] = instants[in_range].astype("datetime64[us]").astype(np.int64)
    return times


def _read_numbers(numbers: NDArray[Any], reader: TimeReader) -> NDArray[np.int64] | None:
    """Reads numbers that are all in one unit and in range; None if they are not."""
    if reader.format is not None or not (numbers.dtype.kind == "i" or numbers.dtype == np.float64):
        return None
    low, high = numbers.min().item(), numbers.max().item()
    unit = reader.unit or guess_unit(high)
    nanos = NANOS_PER_UNIT[unit]
    in_range = 0 <= low <= high < 2**63 and high * nanos / 1000 < LATEST
    if not in_range or unit == "excel" or (reader.unit is None and guess_unit(low) != unit):
        return None
    if reader.refuses_lookalikes and any(low < most and least <= high for least, most in LOOKALIKES.values()):
        return None
    whole = numbers.astype(np.int64)
    if nanos < 1000:
        return whole // (1000 // nanos) + epoch_of(unit)
    fraction = np.rint((numbers - whole) * (nanos // 1000)).astype(np.int64)
    times: NDArray[np.int64] = whole * (nanos // 1000) + fraction
    return times


def _read_plain(value: Any, reader: TimeReader, now: int) -> int:
    try:
        return NEVER if value is None or isinstance(value, LongNumber) else reader.read(value, now)
    except Exception:  # the one-at-a-time reader will meet it again, and name it
        return NEVER
