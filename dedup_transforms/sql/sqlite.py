"""The sink's way with SQLite."""

import contextlib
import os
import re
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import Any, ClassVar, Final
from uuid import UUID

from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.sql.database import Database, Slot, Values, mentions, quoted, unsuitable

# Python 3.10 hides SQLite's result codes, so these are their fixed messages.
_PASSING: Final = re.compile(r"database (\w+ )?is locked|database or disk is full")
_OF_THE_FILE: Final = re.compile(
    r"disk I/O error|attempt to write a readonly|unable to open|access permission denied|locking protocol"
    r"|database schema has changed|interrupted|query aborted|abort due to"
)

_AFFINITIES: Final = (
    ("INTEGER", "INT"),
    ("TEXT", "CHAR|CLOB|TEXT"),
    ("BLOB", "BLOB|^$"),
    ("REAL", "REAL|FLOA|DOUB"),
)
_NUMBER: Final = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(?:[eE][-+]?(\d+))?\s*", re.ASCII)
_SUITED: Final[dict[str, list[type]]] = {
    "INTEGER": [int, bool],
    "REAL": [float, Decimal],
    "TEXT": [str, Decimal, datetime, date, UUID, dict, int],
}

_UNFILLED_NOT_NULL: Final = """
SELECT name FROM pragma_table_xinfo(:table)
WHERE "notnull" AND NOT hidden AND upper(coalesce(dflt_value, 'NULL')) = 'NULL'
    AND NOT (pk AND upper(type) = 'INTEGER') AND lower(name) <> 'format'
"""
_COLLATED_KEYS: Final = """
SELECT lower(part.name) FROM pragma_index_list(?) AS list, pragma_index_xinfo(list.name) AS part
WHERE list."unique" AND upper(part.coll) <> 'BINARY'
"""
_DEFINITIONS: Final = "SELECT type, sql FROM sqlite_master WHERE tbl_name = :table COLLATE NOCASE"
# The indexes that can refuse a row: unique ones, and those that compute something.
_JUDGING_INDEXES: Final = """
SELECT group_concat(coalesce(part.name, '*')), list.partial
FROM pragma_index_list(:table) AS list, pragma_index_info(list.name) AS part
WHERE list."unique" OR list.partial OR part.name IS NULL GROUP BY list.name
UNION ALL SELECT name, 0 FROM pragma_table_info(:table)  -- A primary key that is the rowid has no index.
WHERE pk AND 'pk' NOT IN (SELECT origin FROM pragma_index_list(:table))
"""


class Sqlite(Database):
    TYPES: ClassVar = {bytes: "BLOB", int: "BIGINT", float: "REAL", bool: "BOOLEAN"} | dict.fromkeys(
        (str, Decimal, datetime, date, UUID, dict), "TEXT"
    )
    ROWS_SEE_EACH_OTHER: ClassVar = True

    def __init__(self, path: str) -> None:
        if path in ("", ":memory:") or "?" in path:
            raise SettingError("$url must name a file, as in sqlite:///events.db")
        self.place = os.path.abspath(path)  # A worker starts in a folder of its own.

    @contextlib.contextmanager
    def attempt(self, seconds: float) -> Iterator[None]:
        if self._connection is None:
            try:
                self._connection = sqlite3.connect(self.place, isolation_level=None, check_same_thread=False)
            except sqlite3.OperationalError as error:
                raise ValueError(f"the database {brief(self.place)} can't be opened: {error}") from error
        self.execute(f"PRAGMA busy_timeout = {int(1000 * min(seconds / 2, 5))}")
        yield

    @contextlib.contextmanager
    def transaction(self, locks: Sequence[int] = ()) -> Iterator[None]:
        with self._connection:
            # FULL, the usual default, lets a power cut bring the journal back, which undoes the commit.
            self.execute("PRAGMA synchronous = EXTRA")
            self.execute("BEGIN IMMEDIATE")  # This locks the whole file.
            yield
            self.execute("COMMIT")

    def write(self, start: str, end: str, columns: Mapping[str, type], rows: Sequence[Values]) -> int:
        return int(self._connection.executemany(_statement(start, end, columns), rows).rowcount)

    def fetch(self, start: str, end: str, columns: Mapping[str, type], rows: Sequence[Values]) -> list[Any]:
        statement = _statement(start, end, columns)
        return [found for row in rows for found in self._connection.execute(statement, row)]

    def slots(self, table: str, columns: Mapping[str, type]) -> dict[str, Slot]:
        query = 'SELECT type, "notnull" FROM pragma_table_info(?) WHERE name = ? COLLATE NOCASE'
        collated = {name for (name,) in self._connection.execute(_COLLATED_KEYS, [table])}
        definitions = dict(self._connection.execute(_DEFINITIONS, {"table": table}))
        is_strict = re.search(r"(?i)\)[\s\w,]*\bSTRICT\b[\s\w,]*$", definitions.get("table", ""))
        slots = {}
        for name, kind in columns.items():
            declared, is_required = self._connection.execute(query, [table, name]).fetchone() or (None, 0)
            affinity = "BLOB" if is_strict and declared == "ANY" else _affinity(declared or "")
            if declared is None or kind not in _SUITED.get(affinity, [kind]):
                raise unsuitable(name, kind, declared)
            converts = affinity in ("REAL", "NUMERIC") and kind in (str, Decimal, dict)
            merges = kind is str and name.lower() in collated
            if is_required or converts or merges:
                fits = partial(_fits, bool(is_required), kind if converts else None)
                slots[name] = Slot(fits=fits, merges_spellings=merges)
        return slots

    def exists(self, table: str) -> bool:
        return bool(self._connection.execute("SELECT 1 FROM pragma_table_info(?)", [table]).fetchall())

    def may_pass(self, error: Exception) -> bool:
        return isinstance(error, sqlite3.OperationalError) and bool(_PASSING.match(str(error)))

    def is_refusal(self, error: Exception) -> bool:
        if isinstance(error, sqlite3.OperationalError):  # A function can fail, as json() does in an index.
            return not (self.may_pass(error) or _OF_THE_FILE.match(str(error)))
        return isinstance(error, sqlite3.IntegrityError | sqlite3.DataError | OverflowError)

    def is_unavoidable(self, refusal: Exception, table: str, filled: Collection[str]) -> bool:
        """SQLite doesn't say what refused a row, so this asks whether anything could tell rows apart."""
        if isinstance(refusal, sqlite3.DataError | OverflowError):  # The row is too big.
            return False
        with self.transaction():
            unfilled, definitions, indexes = [
                self._connection.execute(query, {"table": table}).fetchall()
                for query in (_UNFILLED_NOT_NULL, _DEFINITIONS, _JUDGING_INDEXES)
            ]
        if {name.lower() for (name,) in unfilled} - {name.lower() for name in filled}:
            return True
        on_row = [parts for parts, _ in indexes if any(mentions(parts, name) for name in filled)]
        # One index is the key, whose conflicts are no errors.
        if len(on_row) > 1 or any(is_partial or "*" in parts for parts, is_partial in indexes):
            return False
        return not any(_may_read(kind, text, filled) for kind, text in definitions)


def _statement(start: str, end: str, columns: Mapping[str, type]) -> str:
    given = ", ".join(f"? AS {quoted(name)}" for name in columns)
    return f"{start} (SELECT {given}) AS given {end}"


def _affinity(declared: str) -> str:
    """What SQLite turns a column's values into where it can, by the name of the column's type."""
    return next((name for name, words in _AFFINITIES if re.search(words, declared.upper())), "NUMERIC")


def _fits(is_required: bool, converted: type | None, value: Any) -> bool:
    if value is None:
        return not is_required
    if converted is None or not (found := _NUMBER.fullmatch(value)):
        return True
    return (
        converted is not str and len(found[2] or "") < 4 and Decimal(f"{float(value):.15g}") == Decimal(value)
    )


def _may_read(kind: str, definition: str, columns: Collection[str]) -> bool:
    if kind == "table":
        # A column is named once to declare it. Any more, outside a list of plain names, is an expression.
        rest = re.sub(r"(?i)\b(KEY|UNIQUE)\s*\([^()]*\)", "", definition)
        return any(mentions(rest, name) > 1 for name in columns)
    # A trigger that runs after the insert can reach the row through any view.
    return kind == "trigger" and any(mentions(definition, word) for word in [*columns, "AFTER"])
