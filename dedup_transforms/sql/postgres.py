"""The sink's way with PostgreSQL. Nothing outlives a transaction, so a pool may give each another backend."""

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Final

import psycopg
from psycopg.pq import Conninfo

from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.log import LOGGER
from dedup_transforms.sql import postgres_blame, postgres_types
from dedup_transforms.sql.database import Database, Slot, Values, quoted
from dedup_transforms.sql.watchdog import Watchdog

_CONNECT_SECONDS: Final = 10
_PLACE: Final = ("service", "host", "hostaddr", "port", "dbname", "options")
# The server is read-only, as after a failover, or has ended a transaction that took too long.
_PASSING_STATES: Final = ("25006", "25P03", "25P04")

# The timeouts end the backend's wait, and free its locks, when its writer has given up or vanished.
# Only at READ COMMITTED does a writer that has waited for a lock see what the lock's last holder wrote.
_BEGIN: Final = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT current_setting('synchronous_standby_names') <> '',
    CASE WHEN current_setting('synchronous_commit') <> 'remote_apply'
        THEN set_config('synchronous_commit', 'on', true) END,
    CASE WHEN current_setting('lock_timeout') = '0' THEN set_config('lock_timeout', '{ms:d}', true) END,
    CASE WHEN current_setting('idle_in_transaction_session_timeout') = '0'
        THEN set_config('idle_in_transaction_session_timeout', '{ms:d}', true) END;
"""
_UNLOGGED: Final = """
SELECT oid::regclass::text FROM pg_class WHERE relpersistence = 'u' AND relkind = 'r'
    AND (oid = %(table)s::regclass OR oid IN (SELECT relid FROM pg_partition_tree(%(table)s::regclass)))
"""
_MAY_WRITE: Final = """
SELECT bool_and(coalesce(has_table_privilege(to_regclass(%s), need),
    has_schema_privilege(current_schema, 'CREATE')))
FROM unnest('{SELECT,INSERT,UPDATE}'::text[]) AS need
"""


class Postgres(Database):
    TYPES: ClassVar = postgres_types.TYPES
    ROWS_SEE_EACH_OTHER: ClassVar = False

    _watchdog: Watchdog

    def __init__(self, url: str) -> None:
        try:
            given = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            given = None
        # A bare @ or / in a password puts part of it where later errors would quote it.
        if given is None or any("@" in str(given.get(part)) for part in ("host", "port", "dbname")):
            raise SettingError("$url can't be read: percent-encode any special characters")
        self._settings: dict[str, Any] = given
        defaults = {own.keyword.decode(): own.val.decode() for own in Conninfo.get_defaults() if own.val}
        known = {"dbname": (defaults | given).get("user")} | defaults | given
        self.place = " ".join(str(known.get(part, "")) for part in _PLACE)
        self._hosts = str(given.get("host")).count(",") + 1
        if self._hosts > 1:
            self._settings.setdefault("target_session_attrs", "read-write")
        self._seconds = 0.0
        self._has_standbys = False

    def close(self) -> None:
        if self._connection is not None:
            self._watchdog.close()
            del self._watchdog
        super().close()

    @contextlib.contextmanager
    def attempt(self, seconds: float) -> Iterator[None]:
        self._seconds = seconds
        deadline = time.monotonic() + seconds
        if self._connection is None:
            self._connect(seconds / self._hosts)
        try:
            with self._watchdog.until(deadline):
                yield
        except psycopg.OperationalError as error:
            if self._watchdog.has_hung_up:
                raise TimeoutError(f"the server gave no answer in {seconds:.0f} s") from error
            raise

    def _connect(self, seconds: float) -> None:
        wanted = float(self._settings.get("connect_timeout", _CONNECT_SECONDS))
        timeout = max(int(min(wanted, seconds) if wanted > 0 else seconds), 1)
        settings: dict[str, Any] = self._settings | {"connect_timeout": timeout}
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **settings)
        self._watchdog = Watchdog(connection.fileno())
        self._connection = connection

    @contextlib.contextmanager
    def transaction(self, locks: Sequence[int] = ()) -> Iterator[None]:
        begin = _BEGIN.format(ms=round(self._seconds * 1000))
        if locks:
            numbers = ",".join(f"{lock:d}" for lock in locks)
            begin += f"SELECT count(pg_advisory_xact_lock(n)) FROM unnest('{{{numbers}}}'::bigint[]) AS n"
        try:
            cursor = self._connection.execute(begin)  # With no parameters, it is all one round trip.
            cursor.nextset()
            self._has_standbys = cursor.fetchone()[0]
            yield
        except BaseException:
            with contextlib.suppress(psycopg.OperationalError):  # The first error says more.
                self._connection.rollback()
            raise
        self._connection.commit()

    def write(self, start: str, end: str, columns: Mapping[str, type], rows: Sequence[Values]) -> int:
        return int(self._execute_on(start, end, columns, rows).rowcount)

    def fetch(self, start: str, end: str, columns: Mapping[str, type], rows: Sequence[Values]) -> list[Any]:
        return list(self._execute_on(start, end, columns, rows).fetchall())

    def _execute_on(self, start: str, end: str, columns: Mapping[str, type], rows: Sequence[Values]) -> Any:
        """No statement is prepared, so the rows go in one, as arrays, and it is planned once."""
        types = [self.TYPES[kind] for kind in columns.values()]
        values: Sequence[Any]
        if len(rows) == 1:  # Arrays cost more to send and to plan than one row does to write.
            values = rows[0]
            given = "(SELECT {})".format(", ".join(f"%b::{name}" for name in types))
        else:
            values = [[row[n] for row in rows] for n in range(len(types))]
            # In binary, an array of nothing but nulls has no type to go by.
            marks = ["%b" if any(value is not None for value in array) else "%t" for array in values]
            given = "unnest({})".format(", ".join(map("{}::{}[]".format, marks, types)))
        end = f"AS given ({', '.join(map(quoted, columns))}) {end}"
        return self._connection.execute(
            f"{start.replace('%', '%%')} {given} {end.replace('%', '%%')}", values
        )

    def confirm(self) -> None:
        """Rows that were there already may be from a commit whose wait for a standby was cut short.

        Only a transaction that has written waits, so this makes a large object, and undoes that.
        """
        if (
            self._has_standbys
            and self.execute("SELECT has_function_privilege('lo_create(oid)', 'EXECUTE')")[0]
        ):
            with self._connection.transaction(force_rollback=True):
                self.execute("SELECT lo_create(0)")

    def slots(self, table: str, columns: Mapping[str, type]) -> dict[str, Slot]:
        return postgres_types.slots(self._connection, table, columns)

    def exists(self, table: str) -> bool:
        return self._connection.execute("SELECT to_regclass(%s)", [quoted(table)]).fetchone()[0] is not None

    def has_row_policies(self, table: str) -> bool:
        return bool(self._connection.execute("SELECT row_security_active(%s)", [quoted(table)]).fetchone()[0])

    def may_write(self, table: str) -> bool:
        return bool(self._connection.execute(_MAY_WRITE, [quoted(table)]).fetchone()[0])

    def check_durable(self, table: str) -> None:
        if self.execute("SHOW fsync")[0] == "off":
            LOGGER.warning("fsync is off, so a power cut can lose rows of %s.", brief(table))
        for (name,) in self._connection.execute(_UNLOGGED, {"table": quoted(table)}):
            raise ValueError(f"a crash would empty {brief(name)}, which is UNLOGGED: ALTER it, SET LOGGED")

    def may_pass(self, error: Exception) -> bool:
        state = getattr(error, "sqlstate", None)
        return isinstance(error, psycopg.OperationalError | TimeoutError) or state in _PASSING_STATES

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, psycopg.Error) and postgres_blame.is_refusal(error)

    def is_unavoidable(self, refusal: Exception, table: str, filled: Collection[str]) -> bool:
        assert isinstance(refusal, psycopg.Error)
        with self.transaction():
            return postgres_blame.is_unavoidable(self._connection, refusal, table, filled)
