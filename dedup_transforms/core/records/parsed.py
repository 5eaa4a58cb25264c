"""What the extractor takes, and what it gives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.reading import Function, parse_record
from dedup_transforms.core.records.spans import Spans
from dedup_transforms.core.rules.table import TIME, Rows

Column = list[Any] | NDArray[Any] | Spans


class Parsed(Protocol):
    """A block of records."""

    def __len__(self) -> int: ...

    def column(self, name: Field) -> Column | None:
        """A field's values, with None for the whole, or for any one, that it can't tell at little cost."""

    def record(self, position: int) -> Any:
        """Raises BadRecord for one that could not be parsed."""


class Values:
    """Records as Python's values. One that could not be parsed is a BadRecord."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values

    @classmethod
    def of(cls, elements: Iterable[Any], parse: Function | None) -> "Values":
        values = []
        for element in elements:
            try:
                values.append(element if parse is None else parse_record(parse, element))
            except BadRecord as problem:
                values.append(problem)
        return cls(values)

    def __len__(self) -> int:
        return len(self.values)

    def column(self, name: Field) -> Column | None:
        return [value.get(name) if type(value) is dict else None for value in self.values]

    def record(self, position: int) -> Any:
        if isinstance(value := self.values[position], BadRecord):
            raise value
        return value


class Reading(NamedTuple):
    rows: Rows
    valid: NDArray[np.intp]
    """The position in the block of each row."""
    keys: list[bytes]
    """The encoded key of each row."""
    problems: dict[int, BadRecord]
    """Why each of the other records is invalid, by position."""
    versions: Sequence[bytes] = ()
    """The encoded version of each row, where the latest is kept."""
    earlier: Mapping[int, int] = {}
    """By position, the first instant of each local time that a clock change repeats."""
    rounded: Mapping[int, int] = {}
    """By position, a time that floats would change, as they have it. NEVER if they would change more."""

    @property
    def earliest(self) -> NDArray[np.int64]:
        """For each row, the time that it may move a watermark to."""
        return self.times_with(self.earlier)

    def times_with(self, others: Mapping[int, int]) -> NDArray[np.int64]:
        times = self.rows[:, TIME]
        if not others:
            return times
        return np.fromiter(map(others.get, self.valid.tolist(), times.tolist()), np.int64, len(times))
