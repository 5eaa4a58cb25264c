"""An idempotent sink: writing a record again changes nothing, so what a crash replays leaves no trace."""

from collections.abc import Iterator, Sequence
from datetime import tzinfo
from typing import Any, TypeAlias

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from dedup_transforms.beam.runtime.graph_checks import (
    Discard,
    read_discard,
    refuse_recurring_keys,
    refuse_repeated_results,
    require_kept,
)
from dedup_transforms.beam.runtime.inputs import check_content, check_fields
from dedup_transforms.beam.runtime.reporting import count, error_row
from dedup_transforms.beam.runtime.unpacking import Outputs
from dedup_transforms.core.micros import DurationLike
from dedup_transforms.core.records.fields import Field
from dedup_transforms.core.records.keys import CONTENT
from dedup_transforms.core.records.reading import Function, Selector
from dedup_transforms.core.records.versions import OrderBy
from dedup_transforms.core.shard import names
from dedup_transforms.log import warn
from dedup_transforms.sql.columns import ColumnSettings
from dedup_transforms.sql.rows import Order
from dedup_transforms.sql.writer import Batch, Failure, SqlWriter


class SqlOutputs(Outputs):
    """The output of `WriteToSql`, by attribute or, as a dict, by name."""

    failed: beam.PCollection
    """A row of `element`, `msg`, `stack` and `reason` for each element that can't be written."""


class WriteToSql(beam.PTransform):
    """Writes one row a key to SQLite or PostgreSQL, so that writing a record again changes nothing.

    A key's first row stays, unless `order_by` says which is the newer. An element that can't be written
    leaves by `.failed`, as a row with `element`, `msg`, `stack` and `reason`.

    Args:
        url: "sqlite:///events.db" or "postgresql://user@host/database", which needs the "postgres" extra.
        table: The table's name. It is created if it doesn't exist.
        key: As for `DeduplicateEvents`. It is stored as a hash. With `key_columns` it isn't used.
        event_time: A field name, an `Expression` or a function. By default, the element's timestamp.
        lifetime: A key may have several rows, at least this far apart in event time.
        parse: Turns an element into the record whose fields are read, such as `json.loads`.
        value: Picks what to store of an element. Bytes and text are stored as they are, the rest as JSON.
        ignore: Fields to leave out of `CONTENT`. With `order_by`, those in which a resend may differ.
        time_unit: That of `event_time` and its column. With no `event_time`, of all datetime columns.
        time_format: Likewise, a `strptime` format.
        timezone: The zone of times that name none, in `event_time` and `columns`. By default UTC.
        batch_size: The most rows in one transaction.
        columns: What to store in place of the whole record: `{"id": int, "cents": ("after.cents", int)}`.
            The types are int, float, Decimal, str, bool, bytes, datetime, date, UUID, and dict for JSON.
        key_columns: Those of `columns` that are the table's unique key.
        order_by: The version, as for `KeepLatest`. Only a higher one replaces its key's row, and an equal
            one with other content fails. Versions are kept in the table `<table>_dedup_versions`.
        delete_when: A field name, an `Expression` or a function. If true of a higher version, the row goes.
        allow_placeholders: Take ids such as "NA" or "null" for real ones.
        text_versions: Order versions that are neither numbers nor times by their letters.
        discard: `["failed"]`, if that output is meant to go unread. Otherwise that is an error.
    """

    Outputs: TypeAlias = SqlOutputs

    def __init__(
        self,
        url: str,
        table: str,
        key: Selector | None = None,
        *,
        event_time: Field | Function | None = None,
        lifetime: DurationLike | None = None,
        parse: Function | None = None,
        value: Function | None = None,
        ignore: Field | Sequence[Field] | None = None,
        time_unit: str | None = None,
        time_format: str | None = None,
        timezone: str | tzinfo | None = None,
        batch_size: int = 500,
        columns: ColumnSettings | None = None,
        key_columns: str | Sequence[str] | None = None,
        order_by: OrderBy | Order | None = None,
        delete_when: Field | Function | None = None,
        allow_placeholders: bool = False,
        text_versions: bool = False,
        discard: Discard = (),
    ) -> None:
        given = {
            name: setting
            for name, setting in locals().items()
            if name not in ("self", "__class__", "discard")
        }
        super().__init__()
        self._writer = SqlWriter(**given)
        self._discard = read_discard(discard, self.Outputs)
        self._fields = {
            name: given[name] for name in ("key", "event_time", "ignore", "order_by", "delete_when")
        }

    def display_data(self) -> dict[str, Any]:
        return {"table": self._writer.table.name, "key": self._writer.rows.key}

    def expand(self, elements: beam.PCollection) -> Any:
        rows = self._writer.rows
        check_fields(
            elements, rows.settings.parse, columns=[each.source for each in rows.columns], **self._fields
        )
        if rows.settings.parse is None and CONTENT in rows.settings.selected["key"]:
            check_content(elements)
        if rows.order is None:
            refuse_repeated_results(elements)
            if rows.settings.keys and rows.settings.rules.lifetime is None:
                refuse_recurring_keys(elements, rows.settings.keys)
        if not elements.windowing.is_default():
            elements |= names.LEAVE_WINDOWS >> beam.WindowInto(GlobalWindows())
        outputs = self.Outputs(failed=elements | names.INSERT >> beam.ParDo(_Insert(self._writer)))
        require_kept(outputs, self._discard)
        return outputs


class _Insert(beam.DoFn):
    """Commits before its bundle ends, so a checkpoint never covers a row that isn't in the table."""

    def __init__(self, writer: SqlWriter) -> None:
        self._writer = writer

    def start_bundle(self) -> None:
        self._batch: Batch[tuple[Any, Any]] = Batch(self._writer)

    def process(self, element: Any, timestamp: Any = beam.DoFn.TimestampParam) -> Iterator[Any]:
        yield from _error_rows(self._batch.add((element, timestamp), element, timestamp.micros))

    def finish_bundle(self) -> Iterator[Any]:
        yield from _error_rows(self._batch.commit())
        count("sql_written", self._batch.written)

    def teardown(self) -> None:
        self._writer.close()


def _error_rows(failures: Sequence[tuple[tuple[Any, Any], Failure]]) -> Iterator[Any]:
    for (element, timestamp), (reason, error) in failures:
        count("sql_failed", 1)
        warn("sql_failed", "Rows that can't be written (%s) are going to the failed output.", reason)
        yield GlobalWindows.windowed_value(error_row(element, reason, error), timestamp)
