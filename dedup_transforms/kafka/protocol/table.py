"""Putting the unique records of a batch in a SQL table, before the batch is committed."""

from collections.abc import Callable
from dataclasses import dataclass

from dedup_transforms.core.errors import brief
from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol.changelog import Changelog
from dedup_transforms.kafka.protocol.plan import Target
from dedup_transforms.kafka.protocol.reading import Problem
from dedup_transforms.log import warn
from dedup_transforms.sql.writer import SqlWriter


@dataclass(frozen=True)
class TableInsert:
    writer: SqlWriter
    count: Callable[[str, int], None] | None = None

    @property
    def table(self) -> str:
        return self.writer.table.name

    @property
    def name(self) -> str:
        return f"{self.writer.table.place} {self.table}"

    def check(self, target: Target, broker: Broker | None) -> None:
        """Makes the table if it is missing, unless the job would go on after the rows that it had."""
        if broker:
            self.refuse_if_gone(target, broker)
        self.writer.table.check()

    def refuse_if_gone(self, target: Target, broker: Broker) -> None:
        # In this order, since a replica makes the table before the topic.
        if target.allow_lost_output or not broker.topics([target.progress]) or self.writer.table.exists():
            return
        last = Changelog(broker, (target.progress, 0), stable=True).last()
        if not target.unique or (last and last.generation.table == self.table):
            raise JobError(
                f"the table {brief(self.table)} is gone, with the rows that this job wrote, or is in another"
                f" database. To fill it again, delete the topic {brief(target.progress)}, and start once with"
                " no --group-id or --start-from. To go on without them, start once with --allow-lost-output"
            )

    def __call__(self, records: Columns) -> dict[int, Problem]:
        failed = self.writer.write(records.elements(), records.stamps().tolist())
        if self.count:
            self.count("sql_written", len(records) - len(failed))
            self.count("sql_failed", len(failed))
        for reason, _ in failed.values():
            warn("sql_failed", "Rows that can't be written (%s) are going to the invalid topic.", reason)
        return {at: Problem.of(reason, error) for at, (reason, error) in failed.items()}
