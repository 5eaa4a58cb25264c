"""What the extractor takes, and what it gives."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.records.fields import Field, Name, get_fields, members
from dedup_transforms.core.records.reading import Function, parse_record
from dedup_transforms.core.records.spans import Spans
from dedup_transforms.core.rules.table import TIME, Rows

Column = list[Any] | NDArray[Any] | Spans


class Parsed(Protocol):
    """A block of records."""

    def __len__(self) -> int: ...

    def column(self, name: Field) -> Column | None:
        """A field's values, or None. A value that is None or MISSING is asked of `record` instead."""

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

    @classmethod
    def of_all(cls, records: Parsed) -> "Values":
        values, record = [], records.record
        for position in range(len(records)):
            try:
                values.append(record(position))
            except BadRecord as problem:
                values.append(problem)
        return cls(values)

    def __len__(self) -> int:
        return len(self.values)

    def column(self, name: Field) -> Column | None:
        dicts = [value if type(value) is dict else {} for value in self.values]
        with suppress(Exception):  # a member's own code; it is met again, and named
            return get_fields(dicts, name) if isinstance(name, Name) else None
        return None

    def record(self, position: int) -> Any:
        if isinstance(value := self.values[position], BadRecord):
            raise value
        return value


class Beside:
    """Records with more fields, which came beside them as columns: a Kafka key, a header, a topic's name.

    With no `records`, those fields are all that there is. `problems` are records known to be invalid.
    """

    def __init__(
        self,
        records: Parsed | None,
        count: int,
        columns: Mapping[str, list[Any]],
        problems: Mapping[int, BadRecord] = {},
    ) -> None:
        self._records, self._count, self._columns, self._problems = records, count, columns, problems

    def __len__(self) -> int:
        return self._count

    def column(self, name: Field) -> Column | None:
        values: Column | None = None
        if isinstance(name, str) and name in self._columns:
            values = self._columns[name]
        elif self._records is not None:
            values = self._records.column(name)
        if values is not None and self._problems:
            values = list(as_list(values))
            for position in self._problems:
                values[position] = None
        return values

    def record(self, position: int) -> Any:
        if problem := self._problems.get(position):
            raise type(problem)(problem.reason, problem.message)  # a shared one's stack would grow
        record = {} if self._records is None else self._records.record(position)
        if not self._columns:
            return record
        if type(record) is not dict and (record := members(record)) is None:
            raise BadRecord("unparseable", "the record has no fields: it is not an object")
        record = {**record}
        for name, values in self._columns.items():
            record[name] = values[position]
        return record


def as_list(column: Column) -> list[Any]:
    """With None for NumPy's times, which its own lists would turn into numbers."""
    if isinstance(column, np.ndarray) and column.dtype.kind == "M":
        return [None] * len(column)
    return column if isinstance(column, list) else column.tolist()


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
