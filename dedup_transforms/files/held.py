"""What a judge remembers, on its way to or from a --state file."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from dedup_transforms.core.micros import NEVER
from dedup_transforms.files.watermark import Watermark

Parts = Callable[[], Iterable[bytes]]
"""Bytes that are made or read a part at a time: all at once, they would be a copy of every key."""


class Held(NamedTuple):
    """A judge's holds good until it judges again."""

    watermark: Watermark
    floor: int = NEVER
    arrivals: int = 0
    """How many records all runs have read, where a record's place is its version."""
    marks: Parts = tuple
    places: Parts = tuple
    originals: Parts = tuple
