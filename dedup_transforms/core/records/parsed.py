"""What the extractor takes, and what it gives."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain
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
        if built := getattr(records, "built", None):
            return cls(built)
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


def read_in_groups(
    values: Sequence[Any], kinds: Sequence[Hashable], read: Callable[[Any, Any], Parsed]
) -> Parsed:
    """`read(kind, values)` takes all the values of a kind. If it raises BadRecord, each of them is that."""

    def part(kind: Hashable, own: Sequence[Any]) -> Parsed:
        try:
            return read(kind, own)
        except BadRecord as problem:
            return Values([BadRecord(problem.reason, problem.message) for _ in own])

    if len(set(kinds)) == 1:
        return part(kinds[0], values)
    groups = defaultdict(list)
    for position, kind in enumerate(kinds):
        groups[kind].append(position)
    return _Interleaved([(own, part(kind, [values[at] for at in own])) for kind, own in groups.items()])


class _Interleaved:
    """Each part has the positions of its records."""

    def __init__(self, parts: list[tuple[list[int], Parsed]]) -> None:
        self._parts = [part for _, part in parts]
        self._order = np.argsort([at for positions, _ in parts for at in positions]).tolist()
        self._starts = list(accumulate(map(len, self._parts), initial=0))

    def __len__(self) -> int:
        return len(self._order)

    def column(self, name: Field) -> Column | None:
        columns = [(part.column(name), len(part)) for part in self._parts]
        if any(map(_are_times, (own for own, _ in columns))):
            times: list[Any] = [
                own if _are_times(own) else np.full(count, "NaT", "M8[ns]") for own, count in columns
            ]
            return np.asarray(np.concatenate(times).take(self._order))
        joined = list(
            chain.from_iterable([None] * count if own is None else as_list(own) for own, count in columns)
        )
        return list(map(joined.__getitem__, self._order))

    def record(self, position: int) -> Any:
        number = bisect(self._starts, at := self._order[position]) - 1
        return self._parts[number].record(at - self._starts[number])


def _are_times(column: Column | None) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind == "M"


def as_list(column: Column) -> list[Any]:
    """With None for NumPy's times, which its own lists would turn into numbers."""
    if _are_times(column):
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
