"""The same transform for Arrow record batches, which is the way past Beam's cost per element."""

import io
from collections.abc import Iterator
from typing import Any, Final

import apache_beam as beam
import numpy as np
import pyarrow as pa
from apache_beam.utils import windowed_value

from dedup_transforms.beam.runtime.packing import PackFn
from dedup_transforms.beam.runtime.reporting import count
from dedup_transforms.beam.runtime.unpacking import Unpack
from dedup_transforms.beam.transforms.deduplicate import DeduplicateEvents
from dedup_transforms.clock import wall_clock
from dedup_transforms.core.errors import BadRecord, SettingError, brief
from dedup_transforms.core.records.arrow import ArrowRows, has_column, read_rows
from dedup_transforms.core.records.arrow_rows import filter_rows, take_rows
from dedup_transforms.core.records.expression import names_read
from dedup_transforms.core.records.frames import frame_advice
from dedup_transforms.core.shard import names
from dedup_transforms.core.shard.messages import Judged
from dedup_transforms.log import warn

_MOST_ROWS: Final = 131_072
_TABLE: Final = b"t"
_BATCH: Final = b"b"


class _PackBatches(PackFn):
    label = names.PACK_BATCHES

    def process(self, element: Any, whole: Any = beam.DoFn.WindowedValueParam) -> Iterator[Any]:
        stamp, window = whole.timestamp_micros, self.encode_windows(whole.windows)
        if not isinstance(element, pa.RecordBatch | pa.Table):
            message = f"expected an Arrow RecordBatch or Table, not {type(element).__name__}"
            if advice := frame_advice(element):
                warn("frame", "%s", message := f"{message}: {advice}")
            yield self.invalid(element, stamp, BadRecord("unparseable", message))
            return
        for name in names_read(*self.settings.selected.get("compare", ())):
            if self.settings.parse is None and not has_column(element.schema, name):  # or none would conflict
                raise SettingError("$compare reads the column $name, which the table lacks", name=brief(name))
        kind = _TABLE if isinstance(element, pa.Table) else _BATCH
        for batch in (element if kind == _TABLE else pa.Table.from_batches([element])).to_batches(_MOST_ROWS):
            stamps = self.times_from(np.full(batch.num_rows, stamp, np.int64))
            reading = self.extractor().read(ArrowRows(batch, self.settings), wall_clock(), stamps)
            for position, problem in reading.problems.items():
                yield self.invalid(_as_kind(kind, take_rows(batch, np.array([position]))), stamp, problem)
            self.warn_of_doubts(reading)
            for shard, chosen in self.split(reading):
                positions = reading.valid[chosen]
                # Rows that go on to their own keys must travel apart.
                groups = positions.reshape(-1, 1) if self.sends_keys else [positions]
                items = [(_serialize(take_rows(batch, group), kind), stamp, window) for group in groups]
                yield self.pack(shard, reading, chosen, items, stamp)


class _UnpackBatches(Unpack):
    def process(self, judged: Judged) -> Iterator[Any]:
        verdicts, items = judged[:2]
        if self.verdict not in verdicts:
            return
        count(self.name, verdicts.count(self.verdict))
        wanted = np.frombuffer(verdicts, np.uint8) == self.verdict
        for encoded, stamp, window in items:
            batch = self.decode(encoded)
            mask, wanted = wanted[: batch.num_rows], wanted[batch.num_rows :]
            if mask.any():
                element = _as_kind(encoded[-1:], filter_rows(batch, mask))
                yield windowed_value.create(element, stamp, self.windows(window))

    def decode(self, encoded: bytes) -> Any:
        return pa.ipc.open_stream(encoded).read_next_batch()

    def records(self, element: Any) -> Iterator[tuple[Any, Any]]:
        kind = _TABLE if isinstance(element, pa.Table) else _BATCH
        for batch in element.to_batches() if kind == _TABLE else [element]:
            for position, row in enumerate(read_rows(batch)):
                yield _as_kind(kind, take_rows(batch, np.array([position]))), row


class DeduplicateBatches(DeduplicateEvents):
    """`DeduplicateEvents` for elements that are Arrow record batches or tables, whose rows are the records.

    Each output holds elements of the input's kind and schema; an invalid row's `element` is a batch of that
    one row. A function is given a row as a mapping of its columns. The arguments mean what they do in
    `DeduplicateEvents`, which says more of each.

    Args:
        key: A column or an `Expression`, a list of them, a function of the row, or `CONTENT`.
        event_time: A column, an `Expression` or a function. By default, the batch's timestamp.
        allowed_lateness: How far behind the watermark a row is still on time. Needed for unbounded input.
        parse: Turns a row into the record whose fields are read.
        time_unit: The unit of epoch numbers, such as "ms". By default, size decides.
        time_format: A `strptime` format, for text that is not ISO 8601.
        timezone: The zone of times that name none. By default UTC.
        max_future: A row further ahead of the wall clock than this is invalid.
        resolution: How finely the watermark is followed.
        shards: The parts that the keys are split into, which bound the parallelism.
        layout: Where keys are held: "sharded", "by_time" or "per_key".
        key_version: Change it when a function that reads keys gives other results.
        ignore: Columns to leave out of `CONTENT`.
        lifetime: A key may come out again this far, in event time, from an earlier arrival.
        expiry: Whether the lifetime is "fixed" or "sliding".
        max_keys: The most keys to hold.
        compare: Columns, a function or `CONTENT`. A repeat that differs in them is a conflict.
        seen: A bounded PCollection of batches of earlier rows, whose keys are only remembered.
        seen_since: The event time from which `seen` is complete.
        explain: Adds the output `matches`, in which each `element` is a batch of one row.
        deterministic: For bounded input. Gives the same results in whatever order the rows come.
        allow_placeholders: Takes a key such as "NA" or "null" for a real one.
        discard: Outputs whose records are meant to be lost.
    """

    _packer = _PackBatches
    _unpack = _UnpackBatches


def _serialize(batch: pa.RecordBatch, kind: bytes) -> bytes:
    sink = io.BytesIO()  # which gives up its bytes with no copy
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    sink.write(kind)  # after the stream, which must start aligned
    return sink.getvalue()


def _as_kind(kind: bytes, batch: pa.RecordBatch) -> Any:
    return pa.Table.from_batches([batch]) if kind == _TABLE else batch
