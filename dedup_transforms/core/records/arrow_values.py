"""Arrow's values as Python's, with nothing rounded and with no help from pandas."""

from contextlib import suppress
from datetime import datetime, time, timedelta
from typing import Any, Final

import pyarrow as pa

from dedup_transforms.core.micros import number_micros
from dedup_transforms.core.records.arrow_rows import holds
from dedup_transforms.core.records.far_times import Timestamp

UNCONVERTIBLE: Final = (pa.ArrowException, ValueError, OverflowError, KeyError)

# Before Arrow 20, `to_pylist` gives a map only as a list of pairs.
_MAPS_AS_DICTS: Final = {"maps_as_pydicts": "strict"} if int(pa.__version__.split(".")[0]) >= 20 else {}


# Python's own stop at microseconds. The rest is held under the names that pandas gives it.
class _FineDatetime(datetime):
    nanosecond = 0


class _FineTime(time):
    nanosecond = 0


class _FineTimedelta(timedelta):
    nanoseconds = 0


def python_values(array: pa.Array) -> list[Any]:
    """A cell that Python can't hold, such as text that is not UTF-8, is given as its error."""
    try:
        return _convert(array)
    except UNCONVERTIBLE as error:
        if len(array) <= 1:
            return [error] * len(array)
        half = len(array) // 2
        return python_values(array[:half]) + python_values(array[half:])


def _is_beyond_arrow(kind: pa.DataType) -> bool:
    return getattr(kind, "unit", None) == "ns" or (not _MAPS_AS_DICTS and pa.types.is_map(kind))


def _convert(array: pa.Array) -> list[Any]:
    kind = array.type
    if not holds(kind, _is_beyond_arrow):
        with suppress(OverflowError):
            return list(array.to_pylist(**_MAPS_AS_DICTS))
    if not pa.types.is_temporal(kind):
        return [_convert_nested(scalar) for scalar in array]
    if not _is_beyond_arrow(kind):
        return list(map(_convert_time, array))
    if pa.types.is_timestamp(kind):
        coarse_kind = pa.timestamp("us", kind.tz)
    else:
        coarse_kind = pa.time64("us") if pa.types.is_time(kind) else pa.duration("us")
    exact = array.cast(pa.int64()).to_pylist()
    coarse = pa.array([nanos and nanos // 1000 for nanos in exact], coarse_kind).to_pylist()
    return [_refined(c, n % 1000) if n and n % 1000 else c for c, n in zip(coarse, exact, strict=True)]


def _convert_time(scalar: pa.Scalar) -> Any:
    try:
        return scalar.as_py()
    except OverflowError:
        if pa.types.is_duration(scalar.type):
            raise
        unit = "days" if pa.types.is_date32(scalar.type) else getattr(scalar.type, "unit", "ms")
        return Timestamp(number_micros(scalar.value, unit))


def _convert_nested(scalar: pa.Scalar) -> Any:
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.StructScalar):
        return {name: _convert_nested(member) for name, member in scalar.items()}
    if isinstance(scalar, pa.MapScalar):
        names, values = map(_convert, scalar.values.flatten())
        if len(set(names)) < len(names):
            raise ValueError("a map has a key twice")
        return dict(zip(names, values, strict=True))
    if isinstance(scalar, pa.ListScalar):
        return _convert(scalar.values)
    if pa.types.is_temporal(scalar.type):
        return _convert(pa.repeat(scalar, 1))[0]
    if holds(scalar.type, lambda kind: pa.types.is_temporal(kind) or _is_beyond_arrow(kind)):
        return _convert_nested(scalar.value)  # a dictionary, a union or an extension
    return scalar.as_py(**_MAPS_AS_DICTS)


def _refined(value: datetime | time | timedelta, nanos: int) -> Any:
    if isinstance(value, timedelta):
        length = _FineTimedelta(value.days, value.seconds, value.microseconds)
        length.nanoseconds = nanos
        return length
    moment = (
        _FineDatetime.combine(value, value.timetz())
        if isinstance(value, datetime)
        else _FineTime(value.hour, value.minute, value.second, value.microsecond)
    )
    moment.nanosecond = nanos
    return moment
