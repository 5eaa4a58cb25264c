"""Reading the committed records between two offsets, and how far the job has come."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import NEVER
from dedup_transforms.kafka.client.batch import Columns, Offsets, Partition
from dedup_transforms.kafka.client.broker import Broker, require_topics, scan
from dedup_transforms.kafka.errors import Interrupted, JobError
from dedup_transforms.kafka.protocol.changelog import Changelog
from dedup_transforms.kafka.protocol.entry import Entry
from dedup_transforms.kafka.protocol.generation import continuing
from dedup_transforms.kafka.protocol.outputs import TIMESTAMP_HEADER
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import ERA
from dedup_transforms.kafka.protocol.reading import name_topics

Numbers = NDArray[np.int64]
NOWHERE: Final = -1
_LOOKS: Final = 20


class Chunk(NamedTuple):
    records: Columns
    spots: Numbers
    """Each record's partition and offset, as one number."""
    unreadable_headers: list[int]

    def take(self, chosen: NDArray[np.bool_]) -> "Chunk":
        if chosen.all():
            return self
        positions = np.flatnonzero(chosen)
        unreadable = [int(positions.searchsorted(at)) for at in self.unreadable_headers if chosen[at]]
        return Chunk(self.records.take(positions.tolist()), self.spots[positions], unreadable)


class Scanner:
    """`on_progress` is told what is being read, and the share of it that is done."""

    def __init__(self, broker: Broker, plan: Plan, on_progress: Callable[[str, float], None]) -> None:
        self.broker, self.plan, self.on_progress = broker, plan, on_progress
        outputs = plan.target.topics.values() if plan.target else ()
        self.topics = require_topics(broker, [*plan.source.topics, *outputs])
        self._all = self.partitions(*self.topics)
        self.origins = {partition: number * ERA for number, partition in enumerate(self._all)}
        """The spot of each partition's offset 0."""

    def partitions(self, *topics: str) -> list[Partition]:
        return [(name, number) for name in topics for number in range(self.topics[name].partitions)]

    def locate(self, spot: int) -> tuple[str, int, int]:
        return *self._all[spot // ERA], spot % ERA

    def show(self, spot: int) -> str:
        return "{}:{}:{}".format(*self.locate(spot))

    def are_below(self, spots: Numbers, offsets: Offsets) -> NDArray[np.bool_]:
        return spots % ERA < np.array([offsets.get(partition, 0) for partition in self._all])[spots // ERA]

    def starts(self, ends: Offsets, since: int = NEVER) -> Offsets:
        """No earlier record of these partitions has a timestamp of `since` or later."""
        found = self.broker.starts(ends) if since <= 0 else self.broker.offsets_at(ends, since // 1000)
        return {partition: min(found.get(partition, end), end) for partition, end in ends.items()}

    def read(self, starts: Offsets, ends: Offsets) -> Iterator[Chunk]:
        """Of inputs, or else of outputs."""
        names, reached = ", ".join(dict.fromkeys(name for name, _ in starts)), dict(starts)
        total, count = sum(max(ends[part] - start, 0) for part, start in starts.items()), 0
        for fetch in scan(self.broker, starts, ends):
            reached |= fetch.reached
            count += len(fetch.records)
            left = sum(max(ends[part] - offset, 0) for part, offset in reached.items())
            self.on_progress(f"{count:,} records of {names}", 1 - left / total)
            if fetch.runs:
                if fetch.runs[0].partition[0] in self.plan.source.topics:
                    name_topics(self.plan.settings, fetch)
                spots = np.concatenate(
                    [np.fromiter(run.offsets, np.int64) + self.origins[run.partition] for run in fetch.runs]
                )
                chunk = Chunk(fetch.records, spots, fetch.unreadable_headers)
                if len((chunk := chunk.take(self.are_below(spots, ends))).spots):
                    yield chunk


class Progress:
    """The last entries of the job's lanes. `plan` reads records as the job does, or this raises JobError."""

    def __init__(self, broker: Broker, plan: Plan) -> None:
        name = plan.outputs.progress
        for _ in range(_LOOKS):
            found = broker.topics([name])
            count = found[name].partitions if found else 0
            self.logs = [Changelog(broker, (name, number), stable=True) for number in range(count)]
            if not (last := self.logs and self.logs[0].last()):
                raise JobError(
                    f"{brief(name)} holds no progress: no job has run on these outputs, or none lately"
                )
            lasts = [last, *(log.last() for log in self.logs[1 : last.generation.routing.lanes])]
            self.lasts = [own for own in lasts if own and own.generation.id == last.generation.id]
            if len(self.lasts) == last.generation.routing.lanes:
                self.topic, self.plan = found[name], continuing(plan, last.generation)
                self.first: Entry = next(self.logs[0].since(lambda _: False))
                """The earliest that is left."""
                return
        raise Interrupted(f"the lanes in {brief(name)} are of different starts")


def restore_timestamp(records: Columns, at: int) -> None:
    """Gives a record its very first timestamp back, which is the same in every topic that it passes."""
    for name, value in records.headers[at] or ():
        if name == TIMESTAMP_HEADER:
            with suppress(ValueError, TypeError):
                records.timestamps[at] = max(min(int(value), 2**62), -1)  # type: ignore[arg-type]
                return
