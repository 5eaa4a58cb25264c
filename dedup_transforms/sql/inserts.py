"""The statements of a table in which a key's first row stays. docs/internals/formats.md has its format."""

import bisect
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from itertools import filterfalse
from operator import itemgetter
from typing import Final

import msgspec

from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.sql.database import (
    FORMAT,
    Database,
    Slot,
    Values,
    check_format,
    check_name,
    lock_number,
    quoted,
)
from dedup_transforms.sql.rows import RowMaker, SinkRow
from dedup_transforms.sql.side_table import SideTable

_OWN_COLUMNS: Final[dict[str, type]] = {"key_hash": bytes, "occurrence": int, "event_time": int}
_SETTINGS, _READING = b"", b"r"  # The side table's rows for the key and order, and for how they are read
_BIGINT: Final = 2**63 - 1


class Misfit(ValueError):
    """The database would take the row without an error, but not do as it asks."""

    def __init__(self, message: str, reason: str = "unwritable") -> None:
        super().__init__(message)
        self.reason = reason


class Inserts:
    def __init__(self, database: Database, name: str, maker: RowMaker) -> None:
        check_name(name, "$table must be")
        self.database = database
        self.name = name
        self.lock = lock_number(name.encode())
        """Held by whoever creates the table or stores its settings."""
        self.side = SideTable(database, name)
        self._maker = maker
        self._lifetime = maker.settings.rules.lifetime
        self._has_policies = self._was_empty = False
        self._typed = {column.name: column.kind for column in maker.columns}
        self._slots: dict[str, Slot] = {}
        self._key = [column.name for column in maker.columns if column.is_key]
        self.has_format = not self._key
        """Whether the table has the sink's own columns, as it must if none of the user's are its key."""
        self._filled = self._typed
        if self.has_format:
            self._key = ["key_hash", "occurrence"]
            self._filled = _OWN_COLUMNS | (self._typed or {"record": bytes})
            if taken := [name for name in self._typed if name.lower() in ("format", *_OWN_COLUMNS)]:
                raise SettingError(
                    "with no $key_columns, the sink has a column $name of its own: rename that of $columns",
                    name=brief(taken[0]),
                )

    def open(self) -> None:
        """Creates what is missing, and has rows made as the table's were. Raises if none could be written."""
        database, side = self.database, self.side
        # Looking first spares a user who has a table the right to create one.
        if not database.exists(self.name):
            self._create()
        # Other keys speak for themselves, and a writer that only inserts needs no right to a side table.
        is_opaque = self.has_format or Decimal in map(self._typed.get, self._key)
        has_side = self._maker.order or (
            (is_opaque or database.exists(side.name)) and database.may_write(side.name)
        )
        if has_side:
            side.open()
        self.check()
        for table in [self.name, side.name] if self._maker.order else [self.name]:
            database.check_durable(table)
        if has_side:
            self._agree_on_settings()
        else:
            self._maker.continue_from({} if is_opaque else None)

    def check(self) -> None:
        """Raises if no row could be written."""
        if self.has_format:
            own = ", ".join(name for name in self._filled if name not in self._typed)
            check_format(self.database.execute(f"SELECT format, {own} FROM {quoted(self.name)} LIMIT 1"))
        if self._typed:
            self._slots = self.database.slots(self.name, self._typed)
        self._has_policies = self.database.has_row_policies(self.name)
        self._insert([], self._on_conflict())  # This needs the unique constraint and the rights.

    def write(self, rows: Sequence[SinkRow]) -> dict[int, Exception]:
        """Commits all the rows but those whose errors it returns, by index, or raises."""
        # One order for all writers keeps them from deadlocking. A key's rows stay in their order.
        hashed = sorted(((key_hash(row), row) for row in rows), key=itemgetter(0))
        values = [self._values(key, row) for key, row in hashed]
        # No constraint can say "a lifetime apart" on both databases, so a key's writers take turns.
        locks = [] if self._lifetime is None else [lock_number(key) for key, _ in hashed]
        with self._transaction(locks):
            if self._lifetime is None:
                written = self._insert(values)
            else:
                written = self._insert_apart(values, self._lifetime)
            if not written:
                self.database.confirm()
        return {}

    def is_unavoidable(self, refusal: Exception, row: SinkRow) -> bool:
        """Whether it is certain that any other row would have been refused as this one was."""
        return self.database.is_unavoidable(refusal, self.name, self._filled)

    @contextmanager
    def _transaction(self, locks: Sequence[int] = ()) -> Iterator[None]:
        """An empty table takes any settings, so another writer's first rows may have changed them."""
        with self.database.transaction(sorted({*locks, *[self.lock] * self._was_empty})):
            if self._was_empty:
                self._agree_on_settings()
            yield

    def _create(self) -> None:
        columns = [f"format SMALLINT NOT NULL CHECK (format = {FORMAT})"] * self.has_format
        for name, kind in self._filled.items():
            is_required = name in self._key or name not in self._typed
            spelled = quoted(name) if name in self._typed else name
            columns.append(f"{spelled} {self.database.TYPES[kind]}{' NOT NULL' * is_required}")
        self.database.execute(
            f"CREATE TABLE {quoted(self.name)} ({', '.join(columns)}, PRIMARY KEY ({listed(self._key)}))"
        )

    def _agree_on_settings(self) -> None:
        side, settings = self.side, self._maker.description.encode(errors="backslashreplace")
        stored = side.get([_SETTINGS, _READING])
        is_used = self._has_policies or any(
            self.database.execute(f"SELECT 1 FROM {rows} LIMIT 1")
            for rows in (quoted(self.name), f"{quoted(side.name)} WHERE length(key_hash) > 1")
        )
        earlier = stored.get(_SETTINGS, settings)
        if is_used and earlier != settings and not settings.startswith(earlier + b", ordered by "):
            raise ValueError(
                f"it was written with {earlier.decode()!r}, and not with {settings.decode()!r}. Give the same"
                " key, order_by and lifetime, or another table. If they give the same values, say so:"
                f" DELETE FROM {quoted(side.name)} WHERE length(key_hash) = 0"
            )
        self._was_empty = not is_used
        reading = self._maker.continue_from(
            msgspec.json.decode(stored.get(_READING, b"{}")) if is_used else None
        )
        if (agreed := {_SETTINGS: settings, _READING: msgspec.json.encode(reading)}) != stored:
            side.put([(key, value, True) for key, value in agreed.items()])

    def _on_conflict(self) -> str:
        return "NOTHING"

    def _check_fit(self, names: Iterable[str], rows: Sequence[Values]) -> None:
        for place, name in enumerate(names):
            if (slot := self._slots.get(name)) and slot.fits:
                for value in filterfalse(slot.fits, map(itemgetter(place), rows)):
                    raise Misfit(f"the column {brief(name)} can't hold {brief(value)} as it is")

    def _values(self, key: bytes, row: SinkRow) -> Values:
        """In the order of the filled columns."""
        if not self.has_format:
            return row.values
        occurrence = 0 if self._lifetime is None else row.event_time
        return (key, occurrence, row.event_time, *row.values)

    def _selected(self, names: Iterable[str]) -> str:
        return ", ".join(f"given.{quoted(name)}{self._slots.get(name, Slot()).cast}" for name in names)

    def _insert(self, rows: Sequence[Values], on_conflict: str = "NOTHING", condition: str = "1 = 1") -> int:
        self._check_fit(self._filled, rows)
        own_name, own_value = ("format, ", f"{FORMAT}, ") if self.has_format else ("", "")
        start = (
            f"INSERT INTO {quoted(self.name)} ({own_name}{listed(self._filled)})"
            f" SELECT {own_value}{self._selected(self._filled)} FROM"
        )
        end = f"WHERE {condition} ON CONFLICT ({listed(self._key)}) DO {on_conflict}"
        return self.database.write(start, end, self._filled, rows)

    def _insert_apart(self, rows: Sequence[Values], span: int) -> int:
        """Inserts, in order, each row whose key has no other less than `span` away."""
        # Beam's lowest and highest timestamps leave no room for a span in 64 bits.
        at, edge = "given.event_time", _BIGINT - span
        since = f"CASE WHEN {at} < {-edge:d} THEN {-_BIGINT} ELSE {at} - {span:d} END"
        till = f"CASE WHEN {at} > {edge:d} THEN {_BIGINT} ELSE {at} + {span:d} END"
        is_free = (
            f"NOT EXISTS (SELECT 1 FROM {quoted(self.name)} AS held WHERE held.key_hash = given.key_hash"
            f" AND held.event_time > {since} AND held.event_time < {till})"
        )
        if self.database.ROWS_SEE_EACH_OTHER or len({row[0] for row in rows}) == len(rows):
            return self._insert(rows, condition=is_free)
        written = 0
        asked = {"place": int, "key_hash": bytes, "event_time": int}
        while rows:
            places = [(place, row[0], row[2]) for place, row in enumerate(rows)]
            free = sorted(self.database.fetch("SELECT place FROM", f"WHERE {is_free}", asked, places))
            # Those that wait are asked about again, since a trigger may skip the row that they are near.
            apart, rows = _split_apart([rows[place] for (place,) in free], span)
            written += self._insert(apart) if apart else 0
        return written


def key_hash(row: SinkRow) -> bytes:
    return hashlib.sha256(row.key).digest()


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))


def _split_apart(rows: Sequence[Values], span: int) -> tuple[list[Values], list[Values]]:
    """The rows that are at least `span` from each earlier one of their key that is taken, and the others."""
    taken: defaultdict[bytes, list[int]] = defaultdict(list)
    apart, near = [], []
    for row in rows:
        times, at = taken[row[0]], row[2]
        place = bisect.bisect(times, at - span)
        if place < len(times) and times[place] < at + span:
            near.append(row)
        else:
            times.insert(place, at)
            apart.append(row)
    return apart, near
