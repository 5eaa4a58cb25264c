"""From a block of records to a pack: keys, times and versions, and what is doubtful about them."""

from collections.abc import Sequence
from datetime import date, timedelta

import numpy as np

from dedup_transforms.clock import wall_clock
from dedup_transforms.core.errors import BadRecord, brief
from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.columns import Reading, read_columns, with_versions
from dedup_transforms.core.records.fields import members
from dedup_transforms.core.records.reading import EventTimeReader
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.core.settings import Settings
from dedup_transforms.files.job import Job, Timing
from dedup_transforms.files.ordering import OrderDoubts
from dedup_transforms.files.packs import FilePack
from dedup_transforms.formats.blocks import Block, Fields
from dedup_transforms.formats.dates import AmbiguousDate, FileTimeReader
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.header import show_names
from dedup_transforms.similar.texts import TextReader


def make_time_reader(timing: Timing, now: int) -> EventTimeReader:
    today = date(1970, 1, 1) + timedelta(microseconds=now)
    times = FileTimeReader(timing.unit, timing.format, timing.zone, today)
    return EventTimeReader(timing.field, times, timing.max_future)


class Packer:
    def __init__(self, job: Job, names: Sequence[str], absent: Sequence[str], now: int) -> None:
        self._job, self._names, self._now = job, names, now
        self.absent = list(absent)
        """The fields that no record has had so far."""
        self._example = ""
        self._time_reader = make_time_reader(job.timing, now) if job.timing else None
        ordered_by = job.order_by.order_by if job.order_by else None
        self._order_doubts = OrderDoubts(ordered_by) if isinstance(ordered_by, tuple) else None

    def read(self, source: int, block: Block, any_valid: bool) -> FilePack:
        if self._job.is_live:
            self._now = max(self._now, wall_clock())
        fields = block.parse()
        count = len(fields)
        self._look_for_absent(source, block, fields)
        details, versions = np.full(count, None), np.full(count, None)
        if isinstance(self._job.keys, TextReader):
            reading = read_columns(None, self._time_reader, count, fields.column, fields.record, self._now)
            for position in range(count):
                try:
                    details[position] = self._job.keys.read(fields.record(position))
                except BadRecord as error:
                    reading.problems[position] = error
        else:
            reading = fields.read(self._job.keys, self._time_reader, self._now)
            if self._job.keeps_latest and (self._job.order_by or self._job.timing):
                reading = with_versions(reading, self._job.order_by, fields.column, fields.record)
                versions[reading.valid] = np.fromiter(reading.versions, object, len(reading.valid))
            if self._order_doubts:
                name = self._names[source]
                self._order_doubts.look_at(
                    reading, fields.record, lambda at: f"{name} line {block.lines[at]}"
                )
            if self._job.explain:
                key_of = Settings(self._job.keys).key_of
                for position in reading.valid.tolist():
                    details[position] = key_of(fields.record(position))

        rows = reading.rows
        if self._time_reader is None and self._job.rules.lifetime:
            rows[:, TIME] = self._now
        if reading.problems:
            rows = np.zeros((count, rows.shape[1]), np.int64)
            rows[reading.valid] = reading.rows
            for position, problem in reading.problems.items():
                rows[position, TIME] = NEVER
                details[position] = BadRecord(problem.reason, problem.message)  # a traceback holds the block

        unclear = np.zeros(count, np.bool_)
        if self._time_reader and isinstance(times := self._time_reader.times, FileTimeReader):
            has_other_forms = (any_valid or len(reading.valid)) and not times.met_local_order
            if not has_other_forms and not self._job.is_live:
                self._refuse_ambiguous_dates(source, block, reading)
            if times.unclear:
                unclear = np.isin(rows[:, TIME], list(times.unclear))
                times.unclear.clear()
        rounded = np.zeros(count, np.bool_)
        rounded[[at for at in fields.rounded() if at not in reading.problems]] = True
        sources, sizes = np.full(count, source), np.full(count, block.size / count)
        return FilePack(block.records, sources, block.lines, sizes, rows, unclear, rounded, details, versions)

    def take_doubts(self) -> dict[str, str]:
        doubts = self._time_reader.times.take_doubts() if self._time_reader else {}
        return doubts | self._order_doubts.warnings if self._order_doubts else doubts

    def lacks_required_field(self) -> bool:
        return any(field in self._job.required for field in self.absent)

    def explain_absent(self) -> str:
        field = next(field for field in self.absent if field in self._job.required)
        return f"no record has the field {brief(field)}{self._example}"

    def _refuse_ambiguous_dates(self, source: int, block: Block, reading: Reading) -> None:
        """Stops a file that is written that way. A stray one among plain times is only a bad record."""
        for position, problem in reading.problems.items():
            if isinstance(problem, AmbiguousDate):
                raise FileError(f"{self._names[source]} line {block.lines[position]}: {problem}")

    def _look_for_absent(self, source: int, block: Block, fields: Fields) -> None:
        self.absent = [name for name in self.absent if not fields.has(name)]
        if self.absent and not self._example:
            place = f"{self._names[source]} line {block.lines[0]}"
            try:
                named = members(fields.first_record()) or {}
                self._example = f"; {place} has {show_names(list(named)) or 'no named fields'}"
                arrays = [name for name, v in named.items() if isinstance(v, list) and dict in map(type, v)]
                self._example += f". For the records inside it, give --records {arrays[0]}" if arrays else ""
            except BadRecord as problem:
                self._example = f"; at {place}, {problem}"
