"""Whether a record says that its key is deleted."""

import numbers
import re
from typing import Any

import numpy as np

from dedup_transforms.core.errors import SettingTypeError, as_bad_record, brief, call
from dedup_transforms.core.records.fields import MISSING, Field, get_field
from dedup_transforms.core.records.reading import Function, is_field


def check_delete_when(delete_when: object) -> None:
    is_condition = isinstance(delete_when, str) and re.search("[=<>!]", delete_when)
    if is_condition or not (callable(delete_when) or is_field(delete_when)):
        raise SettingTypeError(
            "$delete_when must be a field name, a function or an Expression such as"
            " Expression(\"op == 'd'\"), not $value",
            value=brief(delete_when),
        )


def is_delete(record: Any, delete_when: Field | Function) -> bool:
    """Raises BadRecord."""
    try:
        if callable(delete_when):
            return bool(call(delete_when, record))
        # Not by truthiness: the text "false", or the "c" of a mistaken `op`, would delete a row.
        answer = get_field(record, delete_when)
        return answer not in (MISSING, None, "") and as_bool(answer)
    except Exception as error:
        raise as_bad_record(error, "bad_payload", "it can't be told whether this is a delete") from error


def as_bool(value: Any) -> bool:
    if isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
        return bool(value)
    if isinstance(value, str) and value.lower() in ("true", "false", "1", "0"):
        return value.lower() in ("true", "1")
    raise ValueError(f"{brief(value)} is neither true nor false")
