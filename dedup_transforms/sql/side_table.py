"""The table beside the user's, with its settings and versions. docs/internals/formats.md has its format."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Final

from dedup_transforms.core.errors import brief
from dedup_transforms.sql.database import FORMAT, MAX_NAME_BYTES, Database, Values, check_format, quoted

_SUFFIX: Final = "_dedup_versions"
_COLUMNS: Final[dict[str, type]] = {"key_hash": bytes, "version": bytes, "deleted": bool}


class SideTable:
    def __init__(self, database: Database, table: str) -> None:
        if len(f"{table}{_SUFFIX}".encode()) > MAX_NAME_BYTES:
            start = table.encode()[:31].decode(errors="ignore")
            table = f"{start}_{hashlib.sha256(table.encode()).hexdigest()[:16]}"
        self.name = table + _SUFFIX
        self._database = database

    def open(self) -> None:
        if not self._database.exists(self.name):
            columns = "".join(f"{n} {self._database.TYPES[kind]} NOT NULL, " for n, kind in _COLUMNS.items())
            self._database.execute(
                f"CREATE TABLE {quoted(self.name)} (format SMALLINT NOT NULL CHECK (format = {FORMAT}),"
                f" {columns}PRIMARY KEY (key_hash))"
            )
        check_format(
            self._database.execute(f"SELECT format FROM {quoted(self.name)} LIMIT 1"), brief(self.name)
        )

    def get(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        start = f"SELECT held.key_hash, version FROM {quoted(self.name)} AS held,"
        end = "WHERE held.key_hash = given.key_hash"
        return dict(self._database.fetch(start, end, {"key_hash": bytes}, [(key,) for key in keys]))

    def put(self, rows: Sequence[Values], condition: str = "1 = 1") -> list[bytes]:
        """Locks all the keys, and returns those that are new, or whose `held` row meets the condition."""
        names = ", ".join(_COLUMNS)
        start = f"INSERT INTO {quoted(self.name)} AS held (format, {names}) SELECT {FORMAT}, {names} FROM"
        end = (
            "WHERE 1 = 1 ON CONFLICT (key_hash) DO UPDATE SET version = excluded.version,"
            f" deleted = excluded.deleted WHERE {condition} RETURNING key_hash"
        )
        try:
            return [key for (key,) in self._database.fetch(start, end, _COLUMNS, rows)]
        except Exception as error:
            if self._database.is_refusal(error):  # Nothing in a row is a reason to refuse its version.
                raise ValueError(f"in {brief(self.name)}, {error}") from error
            raise
