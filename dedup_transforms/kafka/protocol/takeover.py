"""Taking the keys from the unique topic: for a job with no progress yet, or with that of release 0.2.0."""

from collections.abc import Iterator
from contextlib import suppress

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import LATEST, NEVER, show_time
from dedup_transforms.kafka.client.batch import Columns, Offsets
from dedup_transforms.kafka.client.broker import Broker, scan
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol.changelog import Changelog
from dedup_transforms.kafka.protocol.entry import Entry
from dedup_transforms.kafka.protocol.older import Marks, OlderEntry
from dedup_transforms.kafka.protocol.outputs import TIMESTAMP_HEADER, OutputTopics
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.reading import read_records
from dedup_transforms.log import LOGGER


class Takeover:
    """Raises JobError if keys are missing. `held` is the last entry whose marks a savepoint has."""

    def __init__(
        self,
        broker: Broker,
        plan: Plan,
        outputs: OutputTopics,
        log: Changelog,
        last: OlderEntry | None,
        held: int | None,
    ) -> None:
        self._broker, self._plan, self._log, self._last = broker, plan, log, last
        self._rules, self._name = plan.settings.rules, plan.outputs.unique or ""
        self.floor = last.floor if last else NEVER
        self.lost = NEVER
        """The newest time of any mark that only the savepoint has."""
        self._topic = outputs.found.get(self._name)
        partitions = [(self._name, number) for number in range(self._topic.partitions if self._topic else 0)]
        self._earliest = self._starts = broker.starts(partitions)
        self._ends = broker.ends(partitions)

        since, gap = plan.outputs.seen_since, None
        if last:
            gap, self._starts = self._needs(last, None)
        elif any(self._earliest.values()):
            gap = f"retention has removed records of {brief(self._name)}"
        is_stale = bool(last and last.stored.seen_since and last.stored.seen_since[0] == since)
        if gap and last and held is not None and not self._needs(last, held)[0]:
            self.lost = last.stored.newest
        elif gap and (since is None or is_stale):
            raise JobError(
                f"{gap}, and their keys could come out again. Give {'a new' if is_stale else 'a'}"
                " --seen-since TIME (seen_since=), the event time from which the output is whole: earlier"
                " records then go to the late output"
            )
        elif since is not None and (gap or not last):
            self.floor = max(self.floor, self._rules.floor_for_seeds(since))
        is_stamped = outputs.configs.get(self._name, {}).get("message.timestamp.type") == "LogAppendTime"
        if is_stamped and plan.settings.times.event_time is None and self._starts != self._ends:
            raise JobError(
                f"the topic {brief(self._name)} replaces timestamps, which are the records' event times here,"
                " so its keys can't be taken over: give --time (event_time=), or another unique topic"
            )

    def marks(self) -> Iterator[Marks]:
        """Emitted records come first, since only they are sure of their digests."""
        if self._last is None and any(self._ends.values()):
            message = "Taking over from %s, which has no progress yet: the other outputs may repeat records."
            LOGGER.warning(message, brief(self._name))
        for fetch in scan(self._broker, self._starts, self._ends):
            yield self._emitted(fetch.records)
        for are_conflicts in (False, True) if self._last else ():
            for entry in self._log.since(self._needs_nothing_before):
                assert isinstance(entry, OlderEntry)
                yield from entry.renewed(self._rules, are_conflicts)

    def _needs_nothing_before(self, entry: Entry, held: int | None = None) -> bool:
        assert isinstance(entry, OlderEntry)
        assert self._last
        newest, given = entry.stored.newest_before, self._last.stored.seen_since
        return (
            entry.number <= max(-1 if held is None else held, given[1] if given else -1)
            or entry.stored.unique_id != self._last.stored.unique_id
            or newest == NEVER
            or not self._rules.outlasts(newest, self._last.floor)
        )

    def _needs(self, last: OlderEntry, held: int | None) -> tuple[str | None, Offsets]:
        """What is needed and gone, if anything is, and where to read the unique topic from."""
        if not self._topic or self._topic.is_other_than(last.stored.unique_id):
            return f"the topic {brief(self._name)} was made anew", self._earliest
        first = next(self._log.since(lambda entry: self._needs_nothing_before(entry, held)))
        assert isinstance(first, OlderEntry)
        if not self._needs_nothing_before(first, held):
            return f"retention has removed entries of {brief(self._log.partition[0])}", self._earliest
        needed = dict.fromkeys(self._earliest, 0)
        if first.stored.unique_id == last.stored.unique_id:
            needed |= zip(self._earliest, first.stored.bookmark, strict=False)
        if given := last.stored.seen_since:
            relied_on = zip(self._earliest, given[2], strict=False)
            needed |= {partition: max(needed[partition], offset) for partition, offset in relied_on}
        matters = last.stored.newest != NEVER and self._rules.outlasts(last.stored.newest, last.floor)
        if matters and last.number != held and any(needed[part] < at for part, at in self._earliest.items()):
            return f"retention has removed records of {brief(self._name)}", self._earliest
        return None, {part: max(needed[part], at) for part, at in self._earliest.items()}

    def _emitted(self, records: Columns) -> Marks:
        for at, own in enumerate(records.header(TIMESTAMP_HEADER)):
            with suppress(ValueError, TypeError):
                # The header may be an upstream job's. With no lifetime, a later time does no harm.
                least = -1 if self._rules.lifetime else records.timestamps[at]
                records.timestamps[at] = max(min(int(own), 2**62), least)  # type: ignore[arg-type]
        reading = read_records(self._plan.settings, records, LATEST, seeds=True)
        since, insert = self._plan.outputs.seen_since, self._plan.outputs.insert
        for at, problem in reading.problems.items():
            if (stamp := records.timestamps[at] * 1000) >= (NEVER if since is None else since):
                raise JobError(
                    f"a record in the unique topic, with the Kafka timestamp {show_time(stamp)}, can't be"
                    f" read now, so its key could come out again: {problem}. If another program wrote it,"
                    " give a --seen-since (seen_since=) after that time: earlier records are then late"
                )
        if self._last is None and insert and len(reading.valid):
            insert(records.take(reading.valid.tolist()))  # the job before may have stopped between the two
        return reading.rows, reading.versions
