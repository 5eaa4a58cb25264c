"""The error that sends one record to the `invalid` output."""

import reprlib
from typing import Literal

Reason = Literal[
    "unparseable",
    "missing_key",
    "bad_key",
    "missing_time",
    "bad_time",
    "future_time",
    "bad_payload",
    "unencodable",
]


class BadRecord(ValueError):
    """A record that can't be judged. `reason` is short, to group by, and holds no payload."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


def brief(value: object) -> str:
    """Quotes a user's value for a message: short, and with no control characters."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"  # Python refuses to print the largest ones
    return _SHORT.repr(value)


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
