"""Starting from the output topics: after a crash, from a savepoint, or from nothing.

A recovery fences the writers, and gives *seeds*: the marks of all that was committed since the state that the
job holds. Then it opens an epoch, and reading goes on from the last commit. So no committed record is ever
judged again, and each new one is judged on the state that the output stands for.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Final, NamedTuple
from uuid import uuid4

import numpy as np

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.keys import fingerprint
from dedup_transforms.core.rules import latest
from dedup_transforms.core.rules.ledger import Verdicts, make_rows
from dedup_transforms.core.rules.rules import UNIQUE
from dedup_transforms.core.rules.table import TIME, Rows
from dedup_transforms.core.settings import Settings
from dedup_transforms.core.shard.messages import pick
from dedup_transforms.core.snapshot import changed_settings
from dedup_transforms.kafka.batch import Batch, Fetch, Offsets, Partition, Position, spans
from dedup_transforms.kafka.broker import Broker
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.outputs import prepare_outputs
from dedup_transforms.kafka.progress import Entry, Renewal, SeenSince, Serial, progress_topic
from dedup_transforms.kafka.reader import scan
from dedup_transforms.kafka.reading import read_again, remake_batch
from dedup_transforms.kafka.writer import Target, Writer
from dedup_transforms.log import LOGGER

_SEED_ROWS: Final = 32_768
_UNKNOWN_DIGEST: Final = 0
OTHER_OUTPUT: Final = (
    "the savepoint has judged records that these output topics don't account for: it was taken with other"
    " outputs, or with records in flight. Start without it, and the job rebuilds its keys from the topics"
)


class Seeds(NamedTuple):
    floor: int
    rows: Rows
    keys: list[bytes]
    versions: Sequence[bytes] = ()


class Recovery:
    """`held` is the last batch that the job's state has judged, if it has any state."""

    def __init__(self, broker: Broker, target: Target, criteria: Settings, held: Serial | None) -> None:
        prepare_outputs(broker, target, criteria)
        self.writer = Writer(broker, target, criteria)
        self._broker = broker
        self._target = target
        self._criteria = criteria
        self._held = held
        self._last = self.writer.last
        self._unique_id, self._partitions = self.writer.unique_partitions()
        self._starts = broker.starts(self._partitions)
        self._floor = self._last.floor if self._last else NEVER
        self._newest = self._last.newest if self._last else NEVER
        if self._last and (changes := changed_settings(self._last.settings, criteria.describe())):
            raise JobError(
                f"the output topics were written with other settings: {changes}. Put them back, or delete the"
                f" topic {brief(progress_topic(target.unique))} to take over from the unique topic alone"
            )
        if self._last is None and self.writer.progress.start:
            raise JobError(
                f"retention has emptied {brief(progress_topic(target.unique))}, so the job's place in the"
                " input is lost. Delete that topic to take over from the unique topic alone, which may repeat"
                " records in the other outputs"
            )
        self._number = self._last.serial.number + 1 if self._last else 0
        self._seen_since = self._last.seen_since if self._last else None
        self._first_live: Offsets = {}
        if held and not self._accounts_for(held):
            raise JobError(OTHER_OUTPUT)

    @property
    def position(self) -> Position:
        """Where to go on reading."""
        return self._last.position if self._last else Position()

    def start_of(self, job: str) -> Entry | None:
        """The first entry of this submission of a job, if it was the last to write."""
        return self._entry(self._last.job_start) if self._last and self._last.job == job else None

    def seeds(self) -> Iterator[Seeds]:
        """Emitted records come first, since only they are sure of their digests. There is at least one."""
        entries = self.writer.progress.since(self._needs_nothing_before) if self._last else iter(())
        first = next(entries, None)
        marked = dict(zip(self._partitions, first.bookmark if first else (), strict=False))
        starts = {partition: marked.get(partition, 0) for partition in self._partitions}
        if gap := self._gap(first, starts):
            starts = self._starts
        self._apply_seen_since(gap, first)
        starts = {partition: max(start, self._starts[partition]) for partition, start in starts.items()}

        yield self._renewed([])
        ends = self._broker.ends(self._partitions)
        if self._last is None and any(ends.values()):
            LOGGER.warning(
                "Taking over from %s, which has no progress yet: the other outputs may repeat records.",
                brief(self._target.unique),
            )
        for fetch in scan(self._broker, starts, ends):
            yield self._emitted(fetch)
        if (since := self._new_seen_since()) is not None:
            relied_on = ends | self._first_live if gap or first is None else self._starts
            number = first.serial.number if first else 0
            self._seen_since = SeenSince(since, number, [relied_on[part] for part in self._partitions])
        duplicates: list[Renewal] = []
        conflicts: list[Renewal] = []
        versions: list[latest.Entry] = []
        for entry in chain([first] if first else [], entries):
            for renewal in entry.renewals:
                (conflicts if renewal.digest is None else duplicates).append(renewal)
            if len(duplicates) >= _SEED_ROWS:
                yield self._renewed(duplicates)
                duplicates = []
            versions += entry.renewed_versions
            if len(versions) >= _SEED_ROWS:
                yield self._renewed_versions(versions)
                versions = []
        if versions:
            yield self._renewed_versions(versions)
        rest = duplicates + conflicts
        yield from (self._renewed(rest[at : at + _SEED_ROWS]) for at in range(0, len(rest), _SEED_ROWS))

    def open(self, job: str, position: Position) -> Serial:
        """Commits the first entry of a new epoch, once all the seeds have been taken."""
        last = self._last
        serial = Serial(uuid4().hex, self._number)
        # After a takeover, this entry stands for all that the unique topic already holds.
        inherits = last is None or last.unique_id != self._unique_id
        entry = Entry(
            serial=serial,
            job=job,
            job_start=last.job_start if last and last.job == job else serial.number,
            settings=self._criteria.describe(),
            unique_id=self._unique_id,
            position=position,
            floor=self._floor,
            bookmark=[self._starts[part] for part in self._partitions]
            if inherits
            else self.writer.bookmark(),
            newest_before=NEVER if inherits else self._newest,
            newest=self._newest,
            seen_since=self._seen_since,
        )
        self.writer.open(entry)
        return serial

    def replay(self, after: Serial, position: Position) -> Iterator[tuple[Batch, Verdicts]]:
        """The input from `position` to the last commit, with the verdicts that were committed for it.

        It is for a pipeline's other steps, whose state has gone back to `position`, just past `after`.
        """
        starts, ends, others = self._settled_after(after)
        for name, topic in position.topics.items():
            if self.position.topics.get(name, topic).id != topic.id:
                raise JobError(f"{brief(name)} was made anew since the savepoint: start without it")
        reached = position.offsets()
        starts = {partition: max(start, reached.get(partition, 0)) for partition, start in starts.items()}
        reached |= starts
        for fetch in scan(self._broker, starts, ends):
            fetch = fetch.before(ends)
            found = [
                others[run.partition].get(offset, UNIQUE) for run in fetch.runs for offset in run.offsets
            ]
            verdicts = np.array(found, np.uint8)
            reached |= {run.partition: run.offsets[-1] + 1 for run in fetch.runs}
            batch = remake_batch(self._criteria, fetch, verdicts)
            batch.position = self.position.moved_back(reached, position.watermark)
            yield batch, verdicts

    def _settled_after(self, after: Serial) -> tuple[Offsets, Offsets, dict[Partition, dict[int, int]]]:
        starts: Offsets = {}
        ends: Offsets = {}
        others: dict[Partition, dict[int, int]] = defaultdict(dict)
        expected = after.number + 1
        for entry in self.writer.progress.since(lambda entry: entry.serial.number <= after.number + 1):
            if entry.serial.number > expected:
                raise JobError("the progress topic no longer reaches back to the savepoint: start without it")
            expected = entry.serial.number + 1
            for run in entry.settled if entry.serial.number > after.number else ():
                starts.setdefault(run.partition, run.start)
                ends[run.partition] = run.end
                others[run.partition].update(zip(run.offsets, run.verdicts, strict=True))
        return starts, ends, others

    def _accounts_for(self, held: Serial) -> bool:
        if self._last is None or self._last.serial.number < held.number:
            return False
        entry = self._entry(held.number)
        return entry is None or entry.serial == held

    def _entry(self, number: int) -> Entry | None:
        entry = next(self.writer.progress.since(lambda entry: entry.serial.number <= number), None)
        return entry if entry and entry.serial.number == number else None

    def _needs_nothing_before(self, entry: Entry) -> bool:
        is_held = self._held is not None and entry.serial.number <= self._held.number
        return is_held or entry.unique_id != self._unique_id or not self._matters(entry.newest_before)

    def _matters(self, time: int) -> bool:
        return time != NEVER and self._criteria.rules.outlasts(time, self._floor)

    def _gap(self, first: Entry | None, starts: Offsets) -> str | None:
        """What is needed and gone, if anything is."""
        unique, progress = brief(self._target.unique), brief(progress_topic(self._target.unique))
        if self._last and self._last.unique_id != self._unique_id:
            return f"the topic {unique} was made anew (to start from nothing, delete {progress} too)"
        if first and not self._needs_nothing_before(first):
            return f"retention has removed entries of {progress}"
        is_all_held = self._last is not None and (
            self._last.serial == self._held or not self._matters(self._last.newest)
        )
        if not is_all_held and any(start < self._starts[partition] for partition, start in starts.items()):
            return f"retention has removed records of {unique}"
        return None

    def _apply_seen_since(self, gap: str | None, first: Entry | None) -> None:
        """It speaks of the output as it was when it was first given, and tends to stay in a job's flags."""
        since, is_new = self._target.seen_since, self._new_seen_since() is not None
        if gap and not (is_new or (since is not None and self._has_all_that_was_relied_on(first))):
            raise JobError(
                f"{gap}, and their keys could come out again. Give {'a' if since is None else 'a new'}"
                " --seen-since TIME (seen_since=), the event time from which the output is whole: earlier"
                " records then go to the late output"
            )
        if since is None:
            return
        if gap:
            LOGGER.warning("Going on, though %s: --seen-since says that nothing later is missing.", gap)
        if gap or first is None:
            self._floor = max(self._floor, self._criteria.rules.floor_for_seeds(since))

    def _new_seen_since(self) -> int | None:
        since = self._target.seen_since
        return None if self._seen_since and self._seen_since.time == since else since

    def _has_all_that_was_relied_on(self, first: Entry | None) -> bool:
        given, last = self._seen_since, self._last
        if not (given and first and last and last.unique_id == self._unique_id):
            return False
        needed = dict(zip(self._partitions, given.offsets, strict=False))
        has_records = all(start <= needed.get(part, 0) for part, start in self._starts.items())
        return has_records and (first.serial.number <= given.entry or self._needs_nothing_before(first))

    def _emitted(self, fetch: Fetch) -> Seeds:
        reading = read_again(self._criteria, fetch.records, self._target.seen_since)
        live = reading.valid[self._criteria.rules.outlasts(reading.rows[:, TIME], self._floor)]
        for run, span in spans(fetch.runs):
            if (at := live.searchsorted(span.start)) < len(live) and live[at] < span.stop:
                self._first_live.setdefault(run.partition, run.offsets[live[at] - span.start])
        if self._last is None and self._target.insert and len(reading.valid):
            # The job before may have stopped between the topic and the table.
            self._target.insert(fetch.records.take(reading.valid.tolist()))
        self._newest = max(self._newest, int(reading.rows[:, TIME].max(initial=NEVER)))
        return self._live(reading.rows, reading.keys, reading.versions)

    def _renewed(self, renewals: Sequence[Renewal]) -> Seeds:
        keys = [renewal.key for renewal in renewals]
        digests = [_UNKNOWN_DIGEST if renewal.digest is None else renewal.digest for renewal in renewals]
        times = [renewal.time for renewal in renewals]
        compares = self._criteria.rules.compares
        return self._live(
            make_rows(b"".join(map(fingerprint, keys)), times, digests if compares else None), keys
        )

    def _renewed_versions(self, entries: Sequence[latest.Entry]) -> Seeds:
        fingerprints, times, digests, versions = zip(*entries, strict=True)
        rows = make_rows(b"".join(fingerprints), times, digests if self._criteria.rules.compares else None)
        return self._live(rows, [], versions)

    def _live(self, rows: Rows, keys: list[bytes], versions: Sequence[bytes] = ()) -> Seeds:
        live = np.flatnonzero(self._criteria.rules.outlasts(rows[:, TIME], self._floor))
        return Seeds(self._floor, rows[live], pick(keys, live), pick(versions, live))
