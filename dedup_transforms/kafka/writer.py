"""Writing judged batches to the output topics, each in one transaction with its progress entry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

import msgspec
import numpy as np

from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.rules import latest
from dedup_transforms.core.rules.ledger import Verdicts
from dedup_transforms.core.rules.rules import CONFLICTS, DUPLICATES, LATE, UNIQUE, Verdict
from dedup_transforms.core.rules.table import DIGEST, TIME
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.batch import Batch, Columns, Partition, Problem, spans
from dedup_transforms.kafka.broker import FENCED_MESSAGE, Broker
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.progress import Entry, ProgressTopic, Renewal, Serial, Settled, progress_topic
from dedup_transforms.kafka.reading import read_again
from dedup_transforms.kafka.records import with_match, with_reason

_INVALID: Final = Verdict.INVALID

Insert = Callable[[Columns], Mapping[int, Problem]]
"""Stores records so that doing it again changes nothing, and returns the problems of those it refused."""


@dataclass(frozen=True)
class Target:
    topics: Mapping[str, str]
    """By output. One with no topic is dropped."""
    seen_since: int | None = None
    insert: Insert | None = None

    @property
    def unique(self) -> str:
        return self.topics["unique"]


def check_topics(inputs: Sequence[str], topics: Mapping[str, str]) -> None:
    unique = topics.get("unique")
    for output, topic in topics.items():
        if not isinstance(topic, str) or not topic:
            raise SettingError(f"${output} must be a topic's name, not $given", given=brief(topic))
        if topic in inputs:
            raise ValueError(f"the topic {topic} is the input, and can't be an output too")
        if unique and output != "unique" and topic in (unique, progress_topic(unique)):
            use = "unique records" if topic == unique else "the job's progress"
            raise ValueError(f"the topic {topic} is for {use}, and can't take others too")


class Writer:
    """Making one fences all others of the unique topic, so `last` stays the last entry, or a commit fails.

    A batch was judged on the state that its predecessor left. So it is written only straight after that one,
    which keeps a worker that wakes from a freeze from adding to its successor's history.
    """

    def __init__(self, broker: Broker, target: Target, criteria: Settings) -> None:
        self._broker = broker
        self._target = target
        self._criteria = criteria
        self._progress_topic = progress_topic(target.unique)
        topics = {*target.topics.values(), self._progress_topic}
        self._transactor = broker.transactor(f"dedup-transforms-{target.unique}", topics)
        self.progress = ProgressTopic(broker, target.unique)
        self.last = self.progress.last()

    def open(self, entry: Entry) -> None:
        """Starts an epoch."""
        self._commit([], entry)

    def write(
        self, serial: Serial, batch: Batch, verdicts: Verdicts, renewed_versions: Sequence[latest.Entry]
    ) -> None:
        last = self.last
        if last is None or serial != last.serial.next():
            raise JobError(FENCED_MESSAGE)
        writes = []
        for verdict in self._criteria.verdicts:
            topic = self._target.topics.get(verdict.output)
            positions = np.flatnonzero(verdicts == verdict).tolist() if topic else []
            if topic and positions:
                records = batch.records if len(positions) == len(verdicts) else batch.records.take(positions)
                if verdict is _INVALID:
                    records = _with_reasons(records, [batch.problems[at] for at in positions])
                if batch.held_times and verdict in (DUPLICATES, CONFLICTS):
                    records = self._with_matches(records, [batch.held_times[at] for at in positions])
                writes.append((topic, records))
                if verdict is UNIQUE:
                    writes += self._insert(records)
        on_time = batch.times()[(verdicts != LATE) & (verdicts != _INVALID)]
        entry = msgspec.structs.replace(
            last,
            serial=serial,
            position=batch.position,
            floor=max(last.floor, self._criteria.rules.horizon(batch.position.watermark)),
            bookmark=self.bookmark(),
            newest_before=last.newest,
            newest=max(last.newest, int(on_time.max(initial=NEVER))),
            settled=_settled(batch, verdicts),
            renewals=self._renewals(batch, verdicts),
            renewed_versions=list(renewed_versions),
        )
        self._commit(writes, entry)

    def unique_partitions(self) -> tuple[str, list[Partition]]:
        """The unique topic's id and partitions."""
        name = self._target.unique
        if (topic := self._broker.topics([name]).get(name)) is None:
            raise JobError(f"Kafka has no topic {brief(name)}")
        return topic.id, [(name, number) for number in range(topic.partitions)]

    def bookmark(self) -> list[int]:
        _, partitions = self.unique_partitions()
        ends = self._broker.ends(partitions)
        return [ends[partition] for partition in partitions]

    def close(self) -> None:
        self._transactor.close()

    def _commit(self, writes: list[tuple[str, Columns]], entry: Entry) -> None:
        self.last = None  # unknown, if the commit fails
        self._transactor.commit(writes, (self._progress_topic, entry.as_records()))
        self.last = entry

    def _insert(self, unique: Columns) -> list[tuple[str, Columns]]:
        """The table goes first: a committed batch is never judged again, and an insert can be repeated."""
        refused = self._target.insert(unique) if self._target.insert else {}
        topic = self._target.topics.get("invalid")
        if not (refused and topic):
            return []
        return [(topic, _with_reasons(unique.take(list(refused)), list(refused.values())))]

    def _with_matches(self, records: Columns, held_times: Sequence[int]) -> Columns:
        headers = [
            with_match(record.headers, self._criteria.key_of(record), held_time)
            for record, held_time in zip(records.elements(), held_times, strict=True)
        ]
        return msgspec.structs.replace(records, headers=headers)

    def _renewals(self, batch: Batch, verdicts: Verdicts) -> list[Renewal]:
        rules = self._criteria.rules
        if self._criteria.keeps_latest or (rules.lifetime and not rules.sliding):
            return []
        repeats = np.flatnonzero((verdicts == DUPLICATES) | (verdicts == CONFLICTS))
        reading = read_again(self._criteria, batch.records.take(repeats.tolist()))
        digests = reading.rows[:, DIGEST].tolist() if rules.compares else [0] * len(repeats)
        conflicts = (verdicts[repeats] == CONFLICTS).tolist()
        columns = reading.keys, reading.rows[:, TIME].tolist(), digests, conflicts
        return [
            Renewal(key, time, None if is_conflict else digest)
            for key, time, digest, is_conflict in zip(*columns, strict=True)
        ]


def _settled(batch: Batch, verdicts: Verdicts) -> list[Settled]:
    settled = []
    for run, span in spans(batch.runs):
        others = np.flatnonzero(verdicts[span] != UNIQUE)
        offsets = [run.offsets[at] for at in others.tolist()]
        first, last = run.offsets[0], run.offsets[-1]
        settled.append(Settled(run.partition, first, last + 1, offsets, verdicts[span][others].tobytes()))
    return settled


def _with_reasons(records: Columns, problems: Sequence[Problem]) -> Columns:
    headers = [
        with_reason(own or [], problem.reason, problem.msg)
        for own, problem in zip(records.headers, problems, strict=True)
    ]
    return msgspec.structs.replace(records, headers=headers)
