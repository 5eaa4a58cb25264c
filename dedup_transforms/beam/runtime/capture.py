"""Taking from each element, as it arrives, all that will be read from it.

Reading in bulk is fast, but happens some elements later, and a source may fill one object again and again.
So only values that can't change are kept for then. Any other record is read at once.
"""

from operator import itemgetter
from types import NoneType
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.clock import wall_clock
from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.extractor import Extracted, Extractor, Reading
from dedup_transforms.core.records.fields import Field, Name, get_field
from dedup_transforms.core.records.keys import CONTENT
from dedup_transforms.core.records.parsed import Column, Values
from dedup_transforms.core.records.reading import parse_record
from dedup_transforms.core.settings import Settings

_FROZEN: Final = frozenset({str, int, float, bool, bytes, NoneType})


class Capture:
    """The elements of a bundle."""

    def __init__(self, settings: Settings, extractor: Extractor) -> None:
        self._extractor, self._parse = extractor, settings.parse
        self._is_by_names = all(isinstance(selector, Name) for selector in settings.selectors)
        self._copies = [s for s in settings.selectors if not isinstance(s, Name)] == [CONTENT]
        self._names = list(settings.selectors) if self._is_by_names else []
        self._values: list[tuple[Any, ...]] = []
        self._wholes: dict[int, Extracted | BadRecord | dict[Any, Any]] = {}
        self._blank = (None,) * len(self._names)
        has_paths = any("." in str(name) for name in self._names)
        # With a single name, itemgetter would give no tuple.
        self._pick = itemgetter(*self._names, self._names[0]) if self._names and not has_paths else None

    def add(self, record: Any) -> None:
        values = None
        try:
            if self._parse is not None:
                record = parse_record(self._parse, record)
            if self._copies and type(record) is dict and _FROZEN.issuperset(map(type, record.values())):
                self._wholes[len(self._values)] = record.copy()
            elif not self._is_by_names or (values := self._take_values(record)) is None:
                self._wholes[len(self._values)] = self._extractor.read_one(record, wall_clock())
        except BadRecord as problem:
            self._wholes[len(self._values)] = problem
        self._values.append(values or self._blank)

    def read(self, stamps: NDArray[np.int64] | None) -> Reading:
        return self._extractor.read(self, wall_clock(), stamps)

    def __len__(self) -> int:
        return len(self._values)

    def column(self, name: Field) -> Column | None:
        if self._copies:
            return Values(list(self._wholes.values())).column(name)
        return list(map(itemgetter(self._names.index(name)), self._values)) if self._is_by_names else None

    def record(self, position: int) -> Any:
        record = self._wholes.get(position)
        if isinstance(record, BadRecord):
            raise record
        return record or dict(zip(self._names, self._values[position], strict=False))

    def _take_values(self, record: Any) -> tuple[Any, ...] | None:
        try:
            if self._pick and type(record) is dict:
                values: tuple[Any, ...] = self._pick(record)
            else:
                values = tuple([get_field(record, name) for name in self._names])
            hash(values)  # fails for a value that can change
        except Exception:  # the readers name what is wrong, if anything is
            return None
        return values
