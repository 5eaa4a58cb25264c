"""From a block of records to a pack, by the extractor, and the faults that only a whole input shows."""

import re
from collections.abc import Sequence
from typing import Final

import numpy as np

from dedup_transforms.clock import wall_clock
from dedup_transforms.core.errors import BadRecord, brief
from dedup_transforms.core.extractor import Extractor, Reading
from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.dates import AmbiguousDate
from dedup_transforms.core.records.deletes import is_delete
from dedup_transforms.core.records.expression import names_read
from dedup_transforms.core.records.fields import members
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.files.job import Job
from dedup_transforms.files.packs import FilePack
from dedup_transforms.formats.blocks import Block, Fields
from dedup_transforms.formats.errors import FileError
from dedup_transforms.formats.header import show_names

_LOCAL_ORDER: Final = re.compile(r"\W*\d\d?[-/ ]\d\d?[-/ ]\d\d")


class Packer:
    def __init__(self, job: Job, names: Sequence[str], absent: Sequence[str], now: int, seeds: bool) -> None:
        self._job, self._names, self._now = job, names, now
        self._extractor = Extractor(job.settings, seeds)
        self.absent = list(absent)
        """The fields that no record has had so far."""
        self._example = ""
        self._has_plain_times: dict[int, bool] = {}

    def read(self, source: int, block: Block) -> FilePack:
        job = self._job
        if job.is_live:
            self._now = max(self._now, wall_clock())
        fields = block.parse()
        count = len(fields)
        self._look_for_absent(source, block, fields)
        clock = None if job.has_times or not job.rules.lifetime else np.full(count, self._now)
        reading = self._extractor.read(fields.parsed(job.settings), self._now, clock)
        if job.has_times and not job.is_live:
            self._refuse_ambiguous_dates(source, block, fields, reading)

        details, versions, deletes = np.full(count, None), np.full(count, None), np.zeros(count, np.bool_)
        if reading.versions:
            versions[reading.valid] = np.fromiter(reading.versions, object, len(reading.valid))
        for at in reading.valid.tolist() if job.texts or job.explain or job.delete_when else ():
            try:
                record = fields.record(at)
                details[at] = job.texts.read(record) if job.texts else job.settings.key_of(record)
                deletes[at] = job.delete_when is not None and is_delete(record, job.delete_when)
            except BadRecord as problem:
                reading.problems[at] = problem

        rows, earliest = reading.rows, reading.earliest
        if reading.problems or len(rows) < count:
            rows, earliest = np.zeros((count, rows.shape[1]), np.int64), np.full(count, NEVER)
            rows[:, TIME] = NEVER
            rows[reading.valid], earliest[reading.valid] = reading.rows, reading.earliest
            for at, fault in reading.problems.items():
                rows[at, TIME] = earliest[at] = NEVER
                details[at] = BadRecord(fault.reason, fault.message)  # a traceback holds the block
        sources, sizes = np.full(count, source), np.full(count, block.size / count)
        return FilePack(
            block.records, sources, block.lines, sizes, rows, earliest, earliest, details, versions, deletes
        )

    def explain_absent(self) -> str | None:
        """Names a field that no record has had, if the run can't be right without it."""
        job = self._job
        # A key's expression of several fields may do without any one of them.
        several = [names for one in job.settings.selected.get("key", ()) if len(names := names_read(one)) > 1]
        spare = set(job.options.ignore).union(*several).difference(job.sparse_fields)
        field = next((field for field in self.absent if field not in spare), None)
        return field and f"no record has the field {brief(field)}{self._example}"

    def _refuse_ambiguous_dates(self, source: int, block: Block, fields: Fields, reading: Reading) -> None:
        """Stops a file that is written that way. A stray one among plain times is only a bad record."""
        if source not in self._has_plain_times and len(reading.valid):
            first = self._job.settings.times.find(fields.record(int(reading.valid[0])))
            self._has_plain_times[source] = not (isinstance(first, str) and _LOCAL_ORDER.match(first))
        for position, problem in () if self._has_plain_times.get(source) else reading.problems.items():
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
