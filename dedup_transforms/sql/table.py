"""Getting rows into a table: through outages, and around the rows that it refuses."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Final, TypeVar

from dedup_transforms.core.errors import SettingError, SettingTypeError, brief
from dedup_transforms.log import LOGGER
from dedup_transforms.sql.database import FORMAT, Database
from dedup_transforms.sql.inserts import Inserts, Misfit
from dedup_transforms.sql.rows import SinkRow
from dedup_transforms.sql.sqlite import Sqlite

_SHORTEST_ATTEMPT: Final = 2
_ONLY_ATTEMPT: Final = 30


T = TypeVar("T")


class Table:
    """It connects when it has to, and again after a loss."""

    def __init__(self, statements: Inserts, patience: float = 60) -> None:
        """`patience` is for how many seconds a transaction is tried; with 0, it is tried once."""
        self.name, self.place = statements.name, statements.database.place
        self._statements = statements
        self._database = statements.database
        self._patience = patience
        self._is_open = False

    def insert(self, rows: Sequence[SinkRow]) -> dict[int, Exception]:
        """Returns the error of each row that is refused for a fault of its own, by its index.

        Raises ConnectionError if the database stays away, and ValueError if the table can take no row.
        """
        refusal = self._patiently(lambda: self._write(rows), self._patience)
        if isinstance(refusal, dict):
            return refusal
        if len(rows) == 1:
            return {0: refusal}
        half = len(rows) // 2
        return self.insert(rows[:half]) | {half + n: error for n, error in self.insert(rows[half:]).items()}

    def open(self) -> None:
        if not self._is_open:
            self.insert([])

    def check(self) -> None:
        """Tries once to open the table, and closes it."""
        try:
            self._patiently(lambda: self._write([]), 0)
        finally:
            self.close()

    def exists(self) -> bool:
        """Tries once, and leaves no connection."""
        with closing(self):
            return self._patiently(lambda: self._check(lambda: self._database.exists(self.name)), 0)

    def close(self) -> None:
        self._is_open = False
        self._database.close()

    def _patiently(self, work: Callable[[], T], patience: float) -> T:
        deadline = time.monotonic() + patience
        pause = 0.1
        while True:
            # Half, so that a connection that has gone silent leaves time for another.
            seconds = max(min(patience / 2, deadline - time.monotonic()), _SHORTEST_ATTEMPT)
            try:
                with self._database.attempt(seconds if patience else _ONLY_ATTEMPT):
                    return work()
            except Exception as error:
                self.close()
                if not self._database.may_pass(error):
                    raise
                if time.monotonic() + pause > deadline:
                    raise ConnectionError(f"the database can't be written: {_first_line(error)}") from error
                LOGGER.warning("Trying the database again in %.1f s: %s", pause, _first_line(error))
                time.sleep(pause)
                pause = min(2 * pause, 5)

    def _write(self, rows: Sequence[SinkRow]) -> dict[int, Exception] | Exception:
        """Returns the errors of the rows that were left out, or writes none and returns the refusal."""
        if not self._is_open:
            self._check(self._statements.open, [self._statements.lock])
            self._is_open = True
        try:
            return self._statements.write(rows) if rows else {}
        except Misfit as error:
            return error
        except Exception as error:
            if not self._database.is_refusal(error):
                if self._database.may_pass(error):
                    raise
                raise self._unusable(error) from error
            if len(rows) == 1:
                self._check(self._statements.check)
                if self._statements.is_unavoidable(error, rows[0]):
                    raise self._unusable(error) from error
            return error

    def _check(self, work: Callable[[], T], locks: Sequence[int] = ()) -> T:
        try:
            with self._database.transaction(locks):
                return work()
        except Exception as error:
            if self._database.may_pass(error):
                raise
            raise self._unusable(error) from error

    def _unusable(self, error: Exception) -> ValueError:
        kind = f" of format {FORMAT}" * self._statements.has_format
        return ValueError(f"the table {brief(self.name)} can't be used as a sink{kind}: {_first_line(error)}")


def database_at(url: str) -> Database:
    """The URL may hold a password, so no message quotes it."""
    if not isinstance(url, str):
        raise SettingTypeError("$url must be text, not $kind", kind=type(url).__name__)
    if url.startswith("sqlite:///"):
        return Sqlite(url.removeprefix("sqlite:///"))
    if not url.startswith(("postgresql://", "postgres://")):
        raise SettingError("$url must start with sqlite:/// or postgresql://")
    try:
        from dedup_transforms.sql.postgres import Postgres
    except ImportError as error:
        raise SettingError(
            '$url names PostgreSQL, which needs psycopg: install this package with its "postgres" extra'
        ) from error
    return Postgres(url)


def _first_line(error: Exception) -> str:
    """PostgreSQL's further lines can quote a row."""
    return str(error).partition("\n")[0]
