"""What the SQL sink stores of a whole record, or of a part of one, as JSON."""

import dataclasses
import math
from collections.abc import Mapping, MutableSequence
from datetime import datetime
from typing import Any, Final

import msgspec
import numpy as np
from google.protobuf import json_format
from google.protobuf.message import Message

from dedup_transforms.core.records.fields import members
from dedup_transforms.core.records.keys import LongNumber

_encode_with_numbers: Final = msgspec.json.Encoder(decimal_format="number").encode


def json_column(value: Any) -> str:
    return _encode_with_numbers(_for_json(value)).decode()


def record_bytes(value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return value.encode()
    return msgspec.json.encode(_for_json(value))


def _for_json(value: Any) -> Any:
    """The encoder would drop field names, write NaN as null, and refuse protobuf, NumPy and pandas."""
    if isinstance(value, LongNumber):
        return msgspec.Raw(str(value))
    if isinstance(value, Message):
        pool = value.DESCRIPTOR.file.pool
        return json_format.MessageToDict(value, preserving_proto_field_name=True, descriptor_pool=pool)
    if isinstance(value, np.datetime64):
        return str(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind not in "mM":
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}")
    if isinstance(value, datetime) and type(value) is not datetime:
        return value.isoformat()
    if isinstance(value, Mapping):
        return {name: _for_json(member) for name, member in value.items()}
    if hasattr(value, "_asdict") or dataclasses.is_dataclass(value):
        named = members(value) or {}
        return {name: _for_json(member) for name, member in named.items() if name is not None}
    if isinstance(value, MutableSequence | tuple) and not isinstance(value, bytearray):
        return [_for_json(part) for part in value]
    return value
