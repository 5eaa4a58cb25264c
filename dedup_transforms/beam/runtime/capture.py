"""Taking from each element, as it arrives, all that will be read from it.

Reading in bulk is fast, but happens some elements later, and a source may fill one object again and again.
So only fields' values that can't change are kept for then. Everything else is read at once.
"""

import copy
from collections.abc import Callable
from operator import index, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.clock import wall_clock
from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.records.columns import Reading, read_columns, with_versions
from dedup_transforms.core.records.fields import Computed, Field, get_field
from dedup_transforms.core.records.reading import (
    Function,
    parse_record,
)
from dedup_transforms.core.settings import Settings


class _Part:
    """One thing that is read from records, with the results of those that were read at once."""

    def __init__(self, read: Function, fields_at: Callable[[int], Any]) -> None:
        self.read = read
        self.results: dict[int, Any] = {}
        self._fields_at = fields_at

    def lookup(self, count: int) -> Callable[[int], Any]:
        """As `at`, but with no Python frame if all were read at once, and well."""
        is_plain = len(self.results) == count and BadRecord not in set(map(type, self.results.values()))
        return self.results.__getitem__ if is_plain else self.at

    def at(self, position: int) -> Any:
        result = self.results.get(position)
        if result is None:
            return self.read(self._fields_at(position))
        if type(result) is BadRecord:
            raise result
        return result


class Capture:
    """The elements of a bundle. `extra` reads something more from each record, or raises BadRecord."""

    def __init__(self, criteria: Settings, extra: Function | None = None) -> None:
        keys, times = self._keys, self._times = criteria.keys, criteria.times
        self._parse = criteria.parse
        self._keeps_latest, self._order_by = criteria.keeps_latest, criteria.order_by
        self._values: list[tuple[Any, ...]] = []
        self._unparseable: dict[int, BadRecord] = {}
        self._names: list[Field] = []
        self._parts: list[_Part] = []
        self._never_in_bulk: list[_Part] = []
        if keys is not None:
            self._key = self._add_part(keys.read_key, keys.key if isinstance(keys.key, tuple) else ())
        if (time := times.event_time) is not None:
            fields = () if callable(time) else (time,)
            self._time = self._add_part(lambda record: times.read_time(record, wall_clock()), fields)
        if keys is not None and keys.compare is not None:
            self._digest = self._add_part(keys.read_digest, ())
        if (versions := criteria.order_by) is not None:
            named = versions.order_by if isinstance(versions.order_by, tuple) else ()
            self._version = self._add_part(versions.read, named)
        if extra is not None:
            self._extra = self._add_part(extra, ())

        self._blank = (None,) * len(self._names)
        has_paths = any("." in str(name) for name in self._names)
        # With a single name, itemgetter would give no tuple.
        self._pick = itemgetter(*self._names, self._names[0]) if self._names and not has_paths else None

    def add(self, record: Any) -> None:
        if self._parse is not None:
            try:
                record = parse_record(self._parse, record)
            except BadRecord as problem:
                self._unparseable[len(self._values)] = problem
                self._values.append(self._blank)
                return
        at_once = self._never_in_bulk
        try:
            if self._pick and type(record) is dict:
                values = self._pick(record)
            else:
                values = tuple([get_field(record, name) for name in self._names]) if self._names else ()
            hash(values)  # fails for a value that can change
        except Exception:  # the readers name what is wrong, if anything is
            values, at_once = self._blank, self._parts
        for part in at_once:
            try:
                part.results[len(self._values)] = part.read(record)
            except BadRecord as problem:
                part.results[len(self._values)] = problem
        self._values.append(values)

    def read(self, stamps: NDArray[np.int64] | None) -> Reading:
        count = len(self._values)
        # Stand-ins for the readers, to which a record is its position.
        keys: Any = copy.copy(self._keys)
        times: Any = copy.copy(self._times)
        if keys is not None:
            keys.read_key = self._key.lookup(count)
            keys.read_digest = self._digest.lookup(count) if keys.compare is not None else None
        times.read_time = lambda position, now: self._time.at(position)
        record = self._parsed if self._unparseable else index
        reading = read_columns(keys, times, count, self._column, record, wall_clock(), stamps)
        order_by: Any = copy.copy(self._order_by)
        if order_by is not None:
            order_by.read = self._version.lookup(count)
        return with_versions(reading, order_by, self._column, record) if self._keeps_latest else reading

    def extra(self, position: int) -> Any:
        return self._extra.at(position)

    def _add_part(self, read: Function, fields: tuple[Field, ...]) -> _Part:
        if any(isinstance(field, Computed) for field in fields):
            fields = ()  # an expression needs the record itself
        part = _Part(read, _fields_of(self._names, self._values))
        self._names += fields
        self._parts.append(part)
        if not fields:
            self._never_in_bulk.append(part)
        return part

    def _column(self, name: Field) -> list[Any]:
        return list(map(itemgetter(self._names.index(name)), self._values))

    def _parsed(self, position: int) -> int:
        if position in self._unparseable:
            raise self._unparseable[position]
        return position


def _fields_of(names: list[Field], values: list[tuple[Any, ...]]) -> Callable[[int], Any]:
    return lambda position: dict(zip(names, values[position], strict=False))
