"""Reading a block of records at once.

Plain text and numbers are read in bulk. Any other value, and every fault, goes to the one-at-a-time readers,
so this file only ever repeats their answer faster. Tests hold it to that.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.micros import EARLIEST, LATEST, NANOS_PER_UNIT, NEVER, SECOND, epoch_of
from dedup_transforms.core.records.fields import Field, Name
from dedup_transforms.core.records.keys import TEXT_TAG, LongNumber, encode_key, fingerprint
from dedup_transforms.core.records.parsed import Column as Column
from dedup_transforms.core.records.parsed import Reading as Reading
from dedup_transforms.core.records.placeholders import find_suspects, is_suspect
from dedup_transforms.core.records.reading import EventTimeReader, KeyReader
from dedup_transforms.core.records.spans import Spans
from dedup_transforms.core.records.times import LOOKALIKES, TimeReader, guess_unit
from dedup_transforms.core.records.versions import VersionReader, time_versions
from dedup_transforms.core.rules.ledger import make_rows
from dedup_transforms.core.rules.table import TIME


def read_columns(
    keys: KeyReader | None,
    time_reader: EventTimeReader | None,
    count: int,
    column: Callable[[Field], Column | None],
    record: Callable[[int], Any],
    now: int,
    stamps: NDArray[np.int64] | None = None,
) -> Reading:
    """Reads `count` records.

    `column(name)` gives a field's values, with None for the whole or for any one that it can't tell.
    `record(position)` gives a whole record, or raises BadRecord. Where `time_reader` names no event time,
    `stamps` are the times; with no reader they are taken unchecked, and with no stamps they are 0.
    """
    encoded = read_keys(keys, count, column)
    times = np.zeros(count, np.int64) if stamps is None else stamps
    if time_reader is not None and time_reader.event_time is not None:
        times = read_times(time_reader, count, column, now)
    unread = times == NEVER
    if time_reader is not None and time_reader.max_future is not None:
        unread |= times > now + time_reader.max_future
    compares = keys is not None and keys.compare is not None
    if compares:
        unread[:] = True
    elif not all(encoded):
        unread |= np.fromiter(map(len, encoded), np.intp, count) == 0

    digests = np.zeros(count, np.int64) if compares else None
    problems = {}
    for position in np.flatnonzero(unread).tolist():
        try:
            whole = record(position)
            if keys is not None and not encoded[position]:
                encoded[position] = keys.read_key(whole)
            time = int(times[position])
            if time_reader is not None and (time == NEVER or not time_reader.is_plausible(time, now)):
                if time_reader.event_time is None:
                    raise time_reader.too_far_ahead(time)
                times[position] = time_reader.read_time(whole, now)
            if keys is not None and digests is not None:
                digests[position] = keys.read_digest(whole)
        except BadRecord as problem:
            problems[position] = problem

    fingerprints = io.BytesIO()  # a join would hold each as an object, at twice the cost
    fingerprints.writelines(map(fingerprint, encoded))
    rows = make_rows(fingerprints.getvalue(), times, digests)
    if not problems:
        return Reading(rows, np.arange(count), encoded, problems)
    valid = np.delete(np.arange(count), list(problems))
    return Reading(rows[valid], valid, [encoded[position] for position in valid.tolist()], problems)


def with_versions(
    reading: Reading,
    order_by: VersionReader | None,
    column: Callable[[Field], Column | None],
    record: Callable[[int], Any],
) -> Reading:
    """Adds the rows' versions, which with no `order_by` are their times. A row that has none is invalid."""
    if order_by is None:
        return reading._replace(versions=time_versions(reading.rows[:, TIME]))
    positions, problems = reading.valid.tolist(), dict(reading.problems)
    versions = [b""] * len(positions)
    for row in [row for row, version in enumerate(versions) if not version]:
        try:
            versions[row] = order_by.read(record(positions[row]))
        except BadRecord as problem:
            problems[positions[row]] = problem
    if len(problems) == len(reading.problems):
        return reading._replace(versions=versions)
    kept = [row for row, version in enumerate(versions) if version]
    keys, problems = [reading.keys[row] for row in kept], dict(sorted(problems.items()))
    return Reading(reading.rows[kept], reading.valid[kept], keys, problems, list(filter(None, versions)))


def read_keys(keys: KeyReader | None, count: int, column: Callable[[Field], Column | None]) -> list[bytes]:
    """Gives b"" for each key that is left to the one-at-a-time reader."""
    if keys is None or not isinstance(keys.key, tuple) or not all(isinstance(n, Name) for n in keys.key):
        return [b""] * count
    columns = [column(name) for name in keys.key]
    parts = [_encode_column(values, not keys.allows_placeholders) for values in columns if values is not None]
    if len(parts) < len(columns):
        return [b""] * count
    if len(parts) == 1:
        return parts[0]
    framed = [[b"%d:%b" % (len(part), part) for part in field] for field in parts]
    joined = map(b"".join, zip([b"l"] * count, *framed, strict=True))
    return [
        key if whole else b"" for key, whole in zip(joined, map(all, zip(*parts, strict=True)), strict=True)
    ]


def _encode_column(column: Column, is_checked: bool) -> list[bytes]:
    if isinstance(column, np.ndarray) and column.dtype.kind == "M":
        return [b""] * len(column)
    if isinstance(column, Spans):
        encoded = column.encoded(TEXT_TAG)
        for position in column.blanks().tolist() + (find_suspects(column, encoded) if is_checked else []):
            encoded[position] = b""
        return encoded
    values = column if isinstance(column, list) else column.tolist()
    if (spans := Spans.of_texts(values)) is not None:
        return _encode_column(spans, is_checked)
    encoded = [encode_key(v) if type(v) is int or (type(v) is str and v.strip()) else b"" for v in values]
    if is_checked and str in set(map(type, values)):
        return [b"" if is_suspect(key) else key for key in encoded]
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
    return np.array([_read_plain(value, time_reader.times, now) for value in values], np.int64)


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
