"""Stored state keeps the reading of records that it was written with, or it would miss their retries.

Releases up to 0.2.0 read a local time in a repeated hour as the earlier of its instants, and cut a version
that is the event time to microseconds. Unless they were told otherwise, they rounded JSON numbers to floats.
"""

import enum
from collections.abc import Mapping
from typing import Final

from dedup_transforms.core.snapshot import check_settings

_READING: Final = "the reading of records"
_EXACT: Final = "exact_numbers"


class Edition(enum.Enum):
    OLDER_ROUNDED = enum.auto()
    OLDER_EXACT = enum.auto()
    CURRENT = enum.auto()

    @classmethod
    def of(cls, description: Mapping[str, str]) -> "Edition":
        names = set(map(_plain, description))
        return cls.CURRENT if _READING in names else cls.OLDER_EXACT if _EXACT in names else cls.OLDER_ROUNDED

    def describe(self) -> dict[str, str]:
        if self is Edition.CURRENT:
            return {_READING: "2"}
        return {_EXACT: "True"} if self is Edition.OLDER_EXACT else {}


def continue_description(stored: Mapping[str, str], current: Mapping[str, str]) -> dict[str, str]:
    """The description to store from now on. Raises ValueError, naming the settings that have changed."""
    if stored == current:
        return dict(current)
    plain = {_plain(name): value for name, value in stored.items()}
    free = [_EXACT] if _READING in plain else [_EXACT, _READING]
    if plain.get("keep") == "latest" and plain.get("compare") == "None":
        free += ["compare", "ignore"]  # no digest is held, and a key that has none matches any payload

    def less(description: Mapping[str, str], names: list[str]) -> dict[str, str]:
        return {name: value for name, value in description.items() if _plain(name) not in names}

    check_settings(less(stored, free), less(current, free))
    kept = {name: value for name, value in stored.items() if _plain(name) in (_EXACT, _READING)}
    return less(current, [_EXACT, _READING]) | kept


def _plain(name: str) -> str:
    """A command stores its settings as flags."""
    return name.removeprefix("--").replace("-", "_")
