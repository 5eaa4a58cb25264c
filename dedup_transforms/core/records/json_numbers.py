"""JSON numbers, read exactly.

A float stands for the number that its `repr` spells, however that is written: 0.1, 0.10 or 1e-1. Any other
number with a fraction or an exponent, such as 1.000000000000000001 or 1e400, is *rounded* by a float, and
would match its neighbours. Integers are never floats.
"""

from decimal import Decimal, InvalidOperation
from typing import Any, Final

from dedup_transforms.core.errors import Doubtful
from dedup_transforms.core.records.keys import LongNumber, SpelledOutFloat

_MOST_CHARACTERS: Final = 4300  # as Python's limit on an integer, since reading either takes quadratic time


def read_number(text: str) -> float | LongNumber:
    """A JSON decoder's hook for floats."""
    number = float(text)
    if (len(text) <= 16 and "e" not in text and "E" not in text) or repr(number) == text:
        return number  # any 15 digits survive a float
    if len(text) > _MOST_CHARACTERS:
        raise Doubtful("unparseable", f"the record has a number of more than {_MOST_CHARACTERS:,} digits")
    try:
        exact = LongNumber(text)
    except InvalidOperation:
        raise Doubtful("unparseable", "the record has a number whose exponent is out of range") from None
    if exact == Decimal(repr(number)):
        return number
    is_spelled_out = exact == Decimal.from_float(number) and exact != exact.to_integral_value()
    return SpelledOutFloat(exact) if is_spelled_out else exact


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


keep_digits: Any = read_number


def number_reader(_: Any) -> Any:
    return read_number


def describe_numbers(source: object) -> dict[str, str]:
    """The stored setting of a parser, or of options. It is absent when off, as in state that predates it."""
    return {"exact_numbers": "True"} if getattr(source, "exact_numbers", False) is True else {}
