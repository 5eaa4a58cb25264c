"""The SQL sink without Beam."""

from collections.abc import Iterable
from typing import Any, Final, Generic, TypeVar

from dedup_transforms.core.errors import BadRecord
from dedup_transforms.core.records.reading import Selector
from dedup_transforms.core.rules.rules import check_count
from dedup_transforms.sql.inserts import Inserts, Misfit
from dedup_transforms.sql.rows import RowMaker, SinkRow
from dedup_transforms.sql.table import Table, database_at
from dedup_transforms.sql.upserts import Upserts

_MAX_BATCH_BYTES: Final = 8 << 20

Failure = tuple[str, Exception]
"""A reason, and the error."""
Ticket = TypeVar("Ticket")


class SqlWriter:
    """The arguments are those of `WriteToSql`. It can be pickled while it has no connection."""

    def __init__(
        self, url: str, table: str, key: Selector | None = None, *, batch_size: int = 500, **settings: Any
    ) -> None:
        check_count(batch_size, "batch_size")
        self.batch_size = batch_size
        self.rows = RowMaker(key, **settings)
        self.table = Table((Upserts if self.rows.order else Inserts)(database_at(url), table, self.rows))

    def write(self, elements: Iterable[Any], timestamps_in_micros: Iterable[int]) -> dict[int, Failure]:
        """Returns the elements that failed, by index. All the others are committed.

        Raises ConnectionError if the database stays away, and ValueError if the table can take no row.
        Some rows may then be written, and writing them again changes nothing.
        """
        batch: Batch[int] = Batch(self)
        failures = []
        for index, (element, timestamp) in enumerate(zip(elements, timestamps_in_micros, strict=True)):
            failures += batch.add(index, element, timestamp)
        return dict(sorted([*failures, *batch.commit()]))

    def check(self) -> None:
        """Tries once to open or create the table, and raises as `write` does. It leaves no connection."""
        self.table.check()

    def close(self) -> None:
        self.table.close()


class Batch(Generic[Ticket]):
    """Rows on their way to a transaction. An element that fails is known by the ticket that it came with."""

    def __init__(self, writer: SqlWriter) -> None:
        self._writer = writer
        self._tickets: list[Ticket] = []
        self._rows: list[SinkRow] = []
        self._bytes = 0
        self.written = 0

    def add(self, ticket: Ticket, element: Any, timestamp: int) -> list[tuple[Ticket, Failure]]:
        """Commits if that fills the batch."""
        self._writer.table.open()  # The table says how its records are read.
        try:
            row = self._writer.rows.make(element, timestamp)
        except BadRecord as error:
            return [(ticket, (error.reason, error))]
        self._tickets.append(ticket)
        self._rows.append(row)
        self._bytes += row.size
        is_full = len(self._rows) >= self._writer.batch_size or self._bytes >= _MAX_BATCH_BYTES
        return self.commit() if is_full else []

    def commit(self) -> list[tuple[Ticket, Failure]]:
        tickets, rows = self._tickets, self._rows
        self._tickets, self._rows, self._bytes = [], [], 0
        refused = self._writer.table.insert(rows) if rows else {}
        self.written += len(rows) - len(refused)
        return [
            (tickets[index], (error.reason if isinstance(error, Misfit) else "unwritable", error))
            for index, error in refused.items()
        ]
