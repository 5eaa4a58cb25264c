"""Putting the unique records of a batch in a SQL table, before the batch is committed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.protocol.reading import Problem
from dedup_transforms.log import warn
from dedup_transforms.sql.writer import SqlWriter


def table_name(url: str, table: str) -> str:
    """The same under any login."""
    parts = urlsplit(url)
    place = Path(parts.path[1:]).absolute() if parts.scheme == "sqlite" else parts.path
    return f"{parts.netloc.rpartition('@')[2]}{place} {table}"


@dataclass(frozen=True)
class TableInsert:
    name: str
    writer: SqlWriter
    count: Callable[[str, int], None] | None = None

    def __call__(self, records: Columns) -> dict[int, Problem]:
        failed = self.writer.write(records.elements(), records.stamps().tolist())
        if self.count:
            self.count("sql_written", len(records) - len(failed))
            self.count("sql_failed", len(failed))
        for reason, _ in failed.values():
            warn("sql_failed", "Rows that can't be written (%s) are going to the invalid topic.", reason)
        return {at: Problem.of(reason, error) for at, (reason, error) in failed.items()}
