"""Reading some of the input's partitions in batches. The clock is passed in."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import copy_context
from time import monotonic, sleep
from typing import Final

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dedup_transforms.core.errors import brief, is_passing
from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.kafka.client.batch import NO_EPOCH, Fetch, Partition
from dedup_transforms.kafka.client.broker import Broker, Topic, require_topics
from dedup_transforms.kafka.client.cursor import MOST_RECORDS
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.protocol.plan import Plan, Source
from dedup_transforms.kafka.protocol.position import ERA, Place, Position, Span
from dedup_transforms.kafka.protocol.reading import Batch, name_topics, read_records
from dedup_transforms.kafka.protocol.trial import Trial
from dedup_transforms.kafka.protocol.watermark import WAKING, PartitionTime, awake, believe_idle
from dedup_transforms.kafka.records import FETCHED_AT
from dedup_transforms.log import LOGGER, warn

_SURVEY_EVERY: Final = SECOND
_SURVEY_SECONDS: Final = 2
_REPORT_STILL_EVERY: Final = 60 * SECOND
"""So that retention never takes the last entry of the progress topic from a job that runs."""
_LONGEST_PARSE: Final = 2 * SECOND
"""A slow `parse` must not hold up commits and checkpoints, but each batch costs messages to all lanes."""
_SMALLEST_BATCH: Final = 512
_RETRY_EVERY: Final = SECOND


def with_first_places(broker: Broker, source: Source, position: Position) -> Position:
    """A topic that the position lacks starts at the group's offsets, or at `start_from`."""
    known, added = {name for name, _ in position}, Position()
    for name, topic in require_topics(broker, source.topics).items():
        partitions = [(name, number) for number in range(topic.partitions)]
        offsets = dict.fromkeys(partitions, 0)
        if name not in known:
            offsets = (broker.ends if source.start_from == "latest" else broker.starts)(partitions)
            offsets |= broker.committed(source.group_id, partitions) if source.group_id else {}
        added |= {partition: Place(partition, topic.id, offsets[partition]) for partition in partitions}
    return added | position


class Reader:
    """Reader `number` of `count` reads its share of the partitions, on from `position`.

    When only the times of its partitions have changed, it says so every `pause`, in an empty batch.
    """

    def __init__(
        self,
        broker: Broker,
        plan: Plan,
        position: Position,
        clock: Callable[[], int],
        pause: int = SECOND,
        number: int = 0,
        count: int = 1,
    ) -> None:
        self.lag: int | None = None
        """How many offsets were left to read, if the brokers answered when they were last asked."""
        self.unread = 0
        """How many the last batch left in its own partitions."""
        self.is_proven = plan.is_proven
        """It is set when another reader has passed the trial."""
        self._broker, self._plan, self._clock, self._pause = broker, plan, clock, pause
        self._number, self._count = number, count
        self._places = {part: place for part, place in awake(position).items() if self._owns(part)}
        self._times = {partition: self._new_time(place.time) for partition, place in self._places.items()}
        self._unassigned = set(self._places)
        self._woke_at: dict[Partition, int] = {}
        self._cursor = broker.cursor()
        self._most = _SMALLEST_BATCH * 4
        self._reported, self._reported_at = dict(self._places), clock()
        self._trial = Trial(plan.settings) if plan.target and plan.target.has_trial else None
        self._unparsed: Fetch | None = None
        self._failed_at, self._context = NEVER, copy_context()
        self._survey(Fetch(), require_topics(broker, plan.source.topics))

    def read(self, timeout: float) -> tuple[Batch, Reading] | None:
        if self._unparsed and 0 <= self._clock() - self._failed_at < _RETRY_EVERY:
            sleep(timeout)
            return None
        fetch = self._unparsed or name_topics(self._plan.settings, self._cursor.read(timeout, self._most))
        if not self._unparsed:
            self._context.run(FETCHED_AT.set, monotonic())
        now, self._unparsed = self._clock(), None
        try:
            reading = self._context.run(self._parse, fetch, now)
        except Exception as error:
            if not is_passing(error):
                raise
            warn("unparsed", "The job waits, since records can't be read for now: %s", error)
            self._unparsed, self._failed_at = fetch, self._clock()
            return None
        if self._trial and self._must_hold_back(self._trial, fetch, reading):
            reading = self._parse(fetch := Fetch(), now)
        if len(fetch.records) >= _SMALLEST_BATCH:
            fitting = len(fetch.records) * _LONGEST_PARSE // max(self._clock() - now, 1)
            self._most = min(max(fitting, _SMALLEST_BATCH), MOST_RECORDS)
        offsets = self._take_in(fetch, reading, now)
        has_surveyed = bool(fetch.lost) or not 0 <= now - self._surveyed_at < _SURVEY_EVERY
        if has_surveyed:
            self._survey(fetch, self._describe(fetch))
        moved = {run.partition for run in fetch.runs}
        self._note_times(self._places.keys() if has_surveyed else moved, has_surveyed, now)

        changed = [place for part, place in self._places.items() if place != self._reported.get(part)]
        if not fetch.runs and 0 <= now - self._reported_at < (
            self._pause if changed else _REPORT_STILL_EVERY
        ):
            return None
        self._reported, self._reported_at = dict(self._places), now
        spans = [
            Span.of(self._places[run.partition], own) for run, own in zip(fetch.runs, offsets, strict=True)
        ]
        spans += [Span(place) for place in changed if place.partition not in moved]
        return Batch.of(fetch.records, spans, reading), reading

    def close(self) -> None:
        self._cursor.close()

    def _parse(self, fetch: Fetch, now: int) -> Reading:
        is_unknown = self._plan.target is None  # only a changelog says how older state read its records
        return read_records(
            self._plan.settings, fetch.records, now, fetch.unreadable_headers, for_any_edition=is_unknown
        )

    def _must_hold_back(self, trial: Trial, fetch: Fetch, reading: Reading) -> bool:
        """Records that are held back are read again."""
        has_held = trial.invalid > 0
        if self.is_proven or trial.is_passed(fetch.records, reading) or fetch.lost:
            self._trial = None
            self._assign(set(self._places) - self._unassigned if has_held else set())
            return has_held
        if trial.invalid:
            trial.say_waiting()
        return trial.invalid > 0

    def _owns(self, partition: Partition) -> bool:
        topics, (name, number) = self._plan.source.topics, partition
        return name in topics and (topics.index(name) + number) % self._count == self._number

    def _new_time(self, time: int = NEVER) -> PartitionTime:
        return PartitionTime(self._plan.settings.rules.lateness, time)

    def _take_in(self, fetch: Fetch, reading: Reading, now: int) -> list[NDArray[np.int64]]:
        """Moves the places on, and returns each run's offsets."""
        times, seen, offsets = np.full(len(fetch.records), NEVER), defaultdict(list), []
        times[reading.valid] = reading.earliest
        for run, own in fetch.slices():
            place = self._places[run.partition]
            if run.offsets[0] < place.offset % ERA:  # where there were only markers before
                place = self._lose(place, run.offsets[0], place.was_cut(run.offsets[0]))
            era, anchor = place.offset // ERA * ERA, run.offsets[-1] + 1
            self._places[run.partition] = replace(place, offset=era + anchor, anchor=anchor, epoch=run.epoch)
            offsets.append(np.array(run.offsets, np.int64) + era)
            seen[run.partition].append(times[own][times[own] != NEVER])
        for partition, offset in fetch.reached.items():
            if (ahead := offset - (place := self._places[partition]).offset % ERA) > 0:
                self._places[partition] = replace(place, offset=place.offset + ahead)
        self.unread = 0
        for partition, parts in seen.items():
            unread = max(fetch.ends[partition] - self._places[partition].offset % ERA, 0)
            self._times[partition].observe(np.concatenate(parts), unread, now)
            self.unread += unread
        return offsets

    def _note_times(self, partitions: Iterable[Partition], has_surveyed: bool, now: int) -> None:
        """A burst may reach an idle partition a moment after another, which must not run ahead meanwhile."""
        follows_clock = self._plan.settings.times.event_time is None
        is_sure = has_surveyed or not any(place.is_idle for place in self._places.values())
        for partition in list(partitions):
            own, place = self._times[partition], self._places[partition]
            if place.is_idle and not own.is_idle:
                self._woke_at[partition] = now
            time = own.clock_time() if follows_clock else own.time
            if not is_sure or 0 <= now - self._woke_at.get(partition, NEVER) < WAKING:
                time = place.time
            self._places[partition] = replace(place, time=time, is_idle=own.is_idle)

    def _describe(self, fetch: Fetch) -> dict[str, Topic]:
        if fetch.lost:  # it is said only once, so it can't wait for the next survey
            return require_topics(self._broker, self._plan.source.topics)
        try:
            found = self._broker.topics(self._plan.source.topics, _SURVEY_SECONDS)
        except Interrupted:
            return {}
        for name in set(self._plan.source.topics) - found.keys():  # or a broker has only just started
            warn(f"gone {name}", "The input topic %s is gone, and holds the watermark.", brief(name))
        return found

    def _survey(self, fetch: Fetch, found: dict[str, Topic]) -> None:
        """Takes in new partitions and lost ones, and asks the brokers which are caught up."""
        now = self._clock()
        present = [(name, n) for name, topic in found.items() for n in range(topic.partitions)]
        present = list(filter(self._owns, present))
        for partition in {*present, *(partition for partition in self._places if partition[0] in found)}:
            self._follow(partition, found[partition[0]], fetch)
        self._assign(self._unassigned.intersection(present))
        ends = self._broker.known_ends(present, _SURVEY_SECONDS)
        lags = {
            partition: max(end - self._places[partition].offset % ERA, 0) for partition, end in ends.items()
        }
        for partition, own in self._times.items():
            is_gone = partition[0] in found and partition[1] >= found[partition[0]].partitions
            own.confirm(is_gone or lags.get(partition) == 0, now)
        believe_idle(self._times.values())
        is_known = len(found) == len(self._plan.source.topics) and len(ends) == len(present)
        self.lag = sum(lags.values()) if is_known else None
        self._surveyed_at = self._clock()

    def _follow(self, partition: Partition, topic: Topic, fetch: Fetch) -> None:
        place, name = self._places.get(partition), brief(partition[0])
        if place is None:
            place = Place(partition, topic.id, 0)
        elif topic.is_other_than(place.topic_id):
            place = self._lose(place, 0, f"the topic {name} was deleted and made anew")
            self._cursor.leave([partition])
        elif partition not in fetch.lost:
            self._places[partition] = replace(place, topic_id=topic.id)
            return
        else:
            offset, cut = place.offset % ERA, fetch.lost[partition]
            start, end = (ask([partition])[partition] for ask in (self._broker.starts, self._broker.ends))
            if cut is not None or end < offset:
                cut = max(end if cut is None else cut, start)
                place = self._lose(place, cut, place.was_cut(cut))
            elif offset < start:
                cause = f"offset {offset} in partition {partition[1]} of {name} is no longer in Kafka"
                place = self._lose(place, start, cause)
            else:  # retention has taken only the anchor
                place = replace(place, epoch=NO_EPOCH)
        self._places[partition] = replace(place, topic_id=topic.id)
        self._times[partition] = self._new_time()
        self._unassigned.add(partition)

    def _assign(self, partitions: set[Partition]) -> None:
        if places := [self._places[partition] for partition in partitions]:
            offsets = {p.partition: p.offset % ERA if p.epoch == NO_EPOCH else p.anchor for p in places}
            self._cursor.seek(offsets, {place.partition: place.epoch for place in places})
            self._unassigned -= partitions

    def _lose(self, place: Place, offset: int, cause: str) -> Place:
        """The place from which to go on."""
        if not self._plan.source.allow_lost_input:
            raise JobError(
                f"{cause}, so records may have been lost before they were read. To go on with those that are"
                " there, give --allow-lost-input (allow_lost_input=True)"
            )
        LOGGER.warning("Going on from offset %s, though %s.", offset, cause)
        era = place.offset // ERA + (offset <= place.offset % ERA)
        return Place(place.partition, place.topic_id, era * ERA + offset)
