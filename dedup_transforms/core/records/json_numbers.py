"""JSON numbers, read exactly.

A float stands for the number that its `repr` spells, however that is written: 0.1, 0.10 or 1e-1. Any other
number with a fraction or an exponent, such as 1.000000000000000001 or 1e400, is *rounded* by a float, and
would match its neighbours. Integers are never floats.
"""

import json
from decimal import Decimal, InvalidOperation
from typing import Any, Final

import msgspec

from dedup_transforms.core.records.keys import LongNumber, SpelledOutFloat

_MOST_CHARACTERS: Final = 4300  # as Python's limit on an integer, since reading either takes quadratic time


class OversizedNumber:
    """One of over 4,300 digits, or with a vast exponent. Only a record that needs its value is invalid."""


def _read_integer(text: str) -> int | OversizedNumber:
    return int(text) if len(text.lstrip("-")) <= _MOST_CHARACTERS else OversizedNumber()


def read_number(text: str) -> float | LongNumber | OversizedNumber:
    """A JSON decoder's hook for floats."""
    number = float(text)
    if (len(text) <= 16 and "e" not in text and "E" not in text) or repr(number) == text:
        return number  # any 15 digits survive a float
    if len(text) > _MOST_CHARACTERS:
        return OversizedNumber()
    try:
        exact = Decimal(text)
    except InvalidOperation:
        return OversizedNumber()
    if exact == Decimal(repr(number)):
        return number
    is_spelled_out = exact == Decimal.from_float(number) and exact != exact.to_integral_value()
    return SpelledOutFloat(exact) if is_spelled_out else LongNumber(exact)


_decode: Final = msgspec.json.Decoder(float_hook=read_number).decode


def read_json(text: str | bytes) -> Any:
    """As `json.loads`, but with exact numbers."""
    try:
        return _decode(text)
    except (ValueError, TypeError):  # Python also writes NaN and lone surrogates
        return json.loads(text, parse_float=read_number, parse_int=_read_integer)


def has_long_numbers(value: Any) -> bool:
    if type(value) is dict:
        return any(map(has_long_numbers, value.values()))
    return any(map(has_long_numbers, value)) if type(value) is list else isinstance(value, LongNumber)


def rounded(value: Any) -> Any:
    """The JSON value as a reader of floats has it."""
    if type(value) is dict:
        return {name: rounded(member) for name, member in value.items()}
    if type(value) is list:
        return list(map(rounded, value))
    return float(value) if isinstance(value, LongNumber) else value
