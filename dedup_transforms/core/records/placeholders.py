"""Keys that producers write when they have none. Records that share one would match, though they differ."""

import json
import re
from typing import Any, Final
from uuid import UUID

import numpy as np

from dedup_transforms.core.errors import Doubtful
from dedup_transforms.core.records.keys import TEXT_TAG, encode_key
from dedup_transforms.core.records.spans import Spans

_ZERO_UUID: Final = UUID(int=0)
_MAX_UUID: Final = str(UUID(int=2**128 - 1))
_NULLS: Final = (
    *(r"\N", "NULL", "Null", "null", "(null)", "None", "none", "nil", "<nil>", "undefined"),
    *("NaN", "nan"),
    *(str(_ZERO_UUID), f"{{{_ZERO_UUID}}}", _ZERO_UUID.hex, _MAX_UUID, _MAX_UUID.upper(), "0" * 24),
)
# Beside other parts of a key, these can mean that a part doesn't apply.
_UNKNOWNS: Final = (
    *("NA", "<NA>", "N/A", "n/a", "#N/A", "-", "UNKNOWN", "Unknown", "unknown"),
    *("{}", "[]", '""', "[object Object]"),
)
_OBJECTS: Final[tuple[dict[str, Any], ...]] = (
    *({branch: None} for branch in ("string", "bytes", "int", "long", "null")),  # Avro's JSON
    {"$oid": "0" * 24},  # MongoDB
    {"NULL": True},  # DynamoDB
    {"String": "", "Valid": False},  # Go's database/sql
    {"Int64": 0, "Valid": False},
)
_IN_ANY_PART: Final = {
    **{encode_key(key): json.dumps(key) for key in (*_NULLS, *_OBJECTS)},
    encode_key(_ZERO_UUID): str(_ZERO_UUID),
    encode_key(_ZERO_UUID.bytes): "16 zero bytes",
}
_AS_WHOLE: Final = _IN_ANY_PART | {encode_key(text): json.dumps(text) for text in _UNKNOWNS}
# A spreadsheet writes an exponent from twelve digits on.
_SCIENTIFIC: Final = re.compile(TEXT_TAG + rb"-?[1-9](?:[.,]([0-9]+))?[Ee]\+(1[1-9]|[2-9][0-9])")
_REMEDY: Final = "If it is a real id, give allow_placeholders=True (--allow-placeholders)"

_TEXTS: Final = [key[1:] for key in _AS_WHOLE if key.startswith(TEXT_TAG)]
_IS_OUTLINE: Final = np.zeros(1 << 16, np.bool_)
"""By the first and the last byte of a text."""
_IS_OUTLINE[[text[0] << 8 | text[-1] for text in _TEXTS]] = True


def check_key(encoded: bytes, named: str = "", is_part: bool = False) -> None:
    """Raises BadRecord for a key, or one of several parts, that different records would share."""
    if name := (_IN_ANY_PART if is_part else _AS_WHOLE).get(encoded):
        raise Doubtful("missing_key", f"the key{named} is {name}, which stands for a missing id. {_REMEDY}")
    if not is_part and _is_rounded(encoded):
        raise Doubtful(
            "bad_key",
            f"the key{named} is {encoded[1:].decode()}, as a spreadsheet rounds a long id: export the column"
            f" as text. {_REMEDY}",
        )


def is_suspect(encoded: bytes) -> bool:
    """False if `check_key` is sure to pass it."""
    return encoded in _AS_WHOLE or (encoded[-3:-2] == b"+" and _is_rounded(encoded))


def find_suspects(texts: Spans, encoded: list[bytes]) -> list[int]:
    """The positions of those that are, at less cost than asking of each."""
    if not len(texts.codes):
        return []
    first, sign, last = (
        texts.codes.take(places, mode="clip") for places in (texts.starts, texts.ends - 3, texts.ends - 1)
    )
    likely = _IS_OUTLINE.take(first.astype(np.uint16) << 8 | last) | (sign == ord("+"))
    return [position for position in np.flatnonzero(likely).tolist() if is_suspect(encoded[position])]


def _is_rounded(encoded: bytes) -> bool:
    found = _SCIENTIFIC.fullmatch(encoded)
    return bool(found and len(found[1] or b"") < int(found[2]))
