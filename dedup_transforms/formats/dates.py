"""Importable until its callers have moved to core.records.times."""

from typing import Any

from dedup_transforms.core.records.dates import AmbiguousDate as AmbiguousDate
from dedup_transforms.core.records.times import TimeReader


class FileTimeReader(TimeReader):
    met_local_order = False
    unclear: set[int] = set()  # noqa: RUF012

    def __init__(self, time_unit: str | None, time_format: str | None, zone: Any, today: Any) -> None:
        super().__init__(time_unit, time_format, zone)
