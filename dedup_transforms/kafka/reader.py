"""Reading topics in batches, with their watermark. No Beam here, and the clock is passed in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Final

from dedup_transforms.core.errors import SettingError, brief
from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.core.records.columns import Reading
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.batch import Batch, Fetch, Offsets, Partition, Position, TopicPosition, spans
from dedup_transforms.kafka.broker import Broker, Topic
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.reading import make_batch
from dedup_transforms.kafka.watermark import Watermark
from dedup_transforms.log import LOGGER, warn

_SURVEY_EVERY: Final = SECOND
_SURVEY_SECONDS: Final = 2
_REPORT_IDLE_EVERY: Final = 10 * SECOND
_REPORT_STILL_EVERY: Final = 600 * SECOND
"""So that retention never takes the last entry of the progress topic from a job that runs."""
_SCAN_SECONDS: Final = 0.02


@dataclass(frozen=True)
class Source:
    topics: tuple[str, ...]
    group_id: str | None = None
    start_from: str = "earliest"
    allow_lost_input: bool = False

    @classmethod
    def from_settings(
        cls, topics: str | Sequence[str], group_id: str | None, start_from: str, allow_lost_input: bool
    ) -> "Source":
        names = tuple(dict.fromkeys(topics)) if isinstance(topics, list | tuple) else (topics,)
        if not names or not all(isinstance(name, str) and name for name in names):
            raise SettingError(
                "$topics must be a topic's name or a list of them, not $given", given=brief(topics)
            )
        if start_from not in ("earliest", "latest"):
            raise SettingError(
                '$start_from must be "earliest" or "latest", not $given', given=brief(start_from)
            )
        return cls(tuple(map(str, names)), group_id, start_from, allow_lost_input)


class Reader:
    """Reads on from `position`. A topic that it lacks starts at the group's offsets, or at `start_from`."""

    def __init__(
        self, broker: Broker, source: Source, criteria: Settings, position: Position, clock: Callable[[], int]
    ) -> None:
        self.lag = 0
        """How many offsets were left to read, when the brokers were last asked."""
        self._broker = broker
        self._source = source
        self._criteria = criteria
        self._clock = clock
        self._ids: dict[str, str] = {}
        self._offsets: Offsets = {}
        self._watermark = Watermark(position.watermark, follows_clock=criteria.times.event_time is None)
        self._surveyed_at = NEVER
        self._cursor = broker.cursor()
        self._left_out = {name: own for name, own in position.topics.items() if name not in source.topics}

        found = broker.topics(source.topics)
        for name in source.topics:
            if name not in found:
                raise JobError(f"Kafka has no topic {brief(name)}")
            known = position.topics.get(name) or self._first_position(name, found[name])
            self._ids[name] = known.id
            for number, (offset, time) in enumerate(zip(known.offsets, known.times, strict=True)):
                self._offsets[name, number] = offset
                self._watermark.track((name, number), time)
        self._follow_topics(found)
        self._cursor.seek(self._offsets)
        self._reported = self.position(), clock()

    def position(self) -> Position:
        topics = {name: TopicPosition(topic_id, [], []) for name, topic_id in self._ids.items()}
        for partition, offset in sorted(self._offsets.items()):
            topics[partition[0]].offsets.append(offset)
            topics[partition[0]].times.append(self._watermark.time_of(partition))
        return Position(self._left_out | topics, self._watermark.value)

    @property
    def watermark(self) -> int:
        return self._watermark.value

    def read(self, timeout: float) -> tuple[Batch, Reading] | None:
        """The next batch, if there is one. Now and then an empty one says how far an idle input has come."""
        fetch = self._cursor.read(timeout)
        now = self._clock()
        batch, reading = make_batch(self._criteria, fetch, now)
        times = batch.times()
        for run, span in spans(fetch.runs):
            self._watermark.observe(run.partition, times[span][times[span] != NEVER], now)
        self._offsets.update(fetch.reached)
        if fetch.lost or not 0 <= now - self._surveyed_at < _SURVEY_EVERY:
            self._survey(now, fetch.lost)
            self._watermark.advance()
        elif not self._watermark.has_idle:  # only a survey after the fetch shows that one is still idle
            self._watermark.advance()

        batch.position = self.position()
        reported, reported_at = self._reported
        pause = _REPORT_STILL_EVERY if batch.position == reported else _REPORT_IDLE_EVERY
        if not batch.records and now - reported_at < pause:
            return None
        self._reported = batch.position, now
        return batch, reading

    def close(self) -> None:
        self._cursor.close()

    def _first_position(self, name: str, topic: Topic) -> TopicPosition:
        source, partitions = self._source, [(name, number) for number in range(topic.partitions)]
        offsets = (self._broker.ends if source.start_from == "latest" else self._broker.starts)(partitions)
        if source.group_id:
            offsets |= self._broker.committed(source.group_id, partitions)
        return TopicPosition(topic.id, [offsets[part] for part in partitions], [NEVER] * len(partitions))

    def _survey(self, now: int, lost: list[Partition]) -> None:
        """Asks the brokers for new partitions, and which are caught up."""
        try:
            found = self._broker.topics(self._source.topics, _SURVEY_SECONDS)
        except Interrupted:
            if lost:
                raise
            found = {}
        moved = self._follow_topics(found)
        for partition in set(lost).intersection(self._offsets) - set(moved):
            name, number = partition
            offset = self._offsets[partition]
            self._lose_input(f"offset {offset} in partition {number} of {brief(name)} is no longer in Kafka")
            moved |= self._broker.starts([partition])
        self._offsets.update(moved)
        if moved:
            self._cursor.seek(moved)
        described = [partition for partition in self._offsets if partition[0] in found]
        ends = self._broker.known_ends(described, _SURVEY_SECONDS)
        for partition, offset in self._offsets.items():
            self._watermark.confirm(partition, partition in ends and offset >= ends[partition], now)
        self.lag = sum(max(end - self._offsets[partition], 0) for partition, end in ends.items())
        if self.watermark > now + 60 * SECOND:
            warn(
                "ahead", "The watermark is ahead of the clock, which was set back. New records will be late."
            )
        self._surveyed_at = self._clock()

    def _follow_topics(self, found: dict[str, Topic]) -> Offsets:
        """Returns the partitions that are new, all of whose records are still to be read."""
        added: Offsets = {}
        for name, topic in found.items():
            if topic.id != self._ids[name]:
                self._lose_input(f"the topic {brief(name)} was deleted and made anew")
                self._ids[name] = topic.id
                for partition in [partition for partition in self._offsets if partition[0] == name]:
                    del self._offsets[partition]
                    self._watermark.drop(partition)
                    self._cursor.leave([partition])
            for number in range(topic.partitions):
                if (name, number) not in self._offsets:
                    self._offsets[name, number] = added[name, number] = 0
                    self._watermark.track((name, number))
        return added

    def _lose_input(self, cause: str) -> None:
        if not self._source.allow_lost_input:
            raise JobError(
                f"{cause}, so records may have been deleted before they were read. To go on from the"
                " earliest that are left, give --allow-lost-input (allow_lost_input=True)"
            )
        LOGGER.warning("Going on from the earliest record, though %s.", cause)


def scan(broker: Broker, starts: Offsets, ends: Offsets) -> Iterator[Fetch]:
    """Reads until each partition is at its end, or past it. A fetch is empty while a broker is silent."""
    left = {partition: ends[partition] for partition, start in starts.items() if start < ends[partition]}
    if not left:
        return
    with closing(broker.cursor()) as cursor:
        cursor.seek({partition: starts[partition] for partition in left})
        while left:
            fetch = cursor.read(_SCAN_SECONDS)
            for name, number in fetch.lost:
                raise JobError(
                    f"records in partition {number} of {brief(name)} are needed, but were deleted. Start"
                    " again, without any savepoint"
                )
            done = [part for part, offset in fetch.reached.items() if part in left and offset >= left[part]]
            cursor.leave(done)
            for partition in done:
                del left[partition]
            yield fetch
