"""Putting the unique records of a batch in a SQL table, before the batch is committed."""

from collections.abc import Callable
from dataclasses import dataclass

from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.protocol.reading import Problem
from dedup_transforms.log import warn
from dedup_transforms.sql.writer import SqlWriter


@dataclass(frozen=True)
class TableInsert:
    writer: SqlWriter
    count: Callable[[str, int], None] | None = None

    @property
    def name(self) -> str:
        return f"{self.writer.table.place} {self.writer.table.name}"

    def __call__(self, records: Columns) -> dict[int, Problem]:
        failed = self.writer.write(records.elements(), records.stamps().tolist())
        if self.count:
            self.count("sql_written", len(records) - len(failed))
            self.count("sql_failed", len(failed))
        for reason, _ in failed.values():
            warn("sql_failed", "Rows that can't be written (%s) are going to the invalid topic.", reason)
        return {at: Problem.of(reason, error) for at, (reason, error) in failed.items()}
