"""Places in the input. They are stored: see docs/internals/formats.md.

A partition's offsets start again when its log is cut or its topic is made anew. Each such loss begins an
*era*, which stands above the 48th bit of our offsets. So they only rise, and compare as plain numbers.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import NEVER
from dedup_transforms.kafka.client.batch import NO_EPOCH, Offsets, Partition

ERA: Final = 1 << 48
UNSETTLED: Final = 255
"""In place of a verdict."""


class Place(msgspec.Struct, frozen=True, array_like=True):
    """How far one partition has been read."""

    partition: Partition
    topic_id: str
    offset: int
    """The next to read."""
    anchor: int = 0
    """Just past the last record, which markers may follow."""
    epoch: int = NO_EPOCH
    """That of the leader which wrote that record. With the anchor, it shows a log that was cut."""
    time: int = NEVER
    """What its records are believed to have reached."""
    is_idle: bool = False

    def was_cut(self, to: int) -> str:
        name, number = self.partition
        return (
            f"the log of partition {number} of {brief(name)} was cut from offset {self.offset % ERA} to {to},"
            " as by an unclean election"
        )


Position = dict[Partition, Place]


class Span(msgspec.Struct, array_like=True):
    """A stretch of one partition, and those of its records that a batch holds."""

    end: Place
    """After the whole batch."""
    count: int = 0
    first: int = 0
    steps: bytes = b""
    """From each record's offset to the next one's, in one byte or eight. Empty if they are all 1."""
    verdicts: bytes = b""
    tick: int = 0
    """On a runner, the tick at which it was read."""

    @classmethod
    def of(cls, end: Place, offsets: NDArray[np.int64]) -> "Span":
        if not len(offsets):
            return cls(end)
        steps = np.diff(offsets)
        longest = steps.max(initial=1)
        packed = b"" if longest == 1 else steps.astype("u1" if longest < 256 else "<i8").tobytes()
        return cls(end, len(offsets), int(offsets[0]), packed)

    def offsets(self) -> NDArray[np.int64]:
        if not self.steps:
            return np.arange(self.first, self.first + self.count)
        steps = np.frombuffer(self.steps, "u1" if len(self.steps) < self.count else "<i8")
        return np.concatenate([[self.first], steps.astype(np.int64)]).cumsum()


def slices(spans: Sequence[Span]) -> Iterator[tuple[Span, slice]]:
    """Each span, with the positions of its records in the batch."""
    start = 0
    for span in spans:
        yield span, slice(start, start := start + span.count)


def advance(position: Position, places: Iterable[Place]) -> Position:
    """Moves the position on to each place that is not behind it, and returns it."""
    for place in places:
        if place.offset >= position.get(place.partition, place).offset:
            position[place.partition] = place
    return position


def is_unread(places: Iterable[Place]) -> bool:
    """Whether the job has yet to pass its first record."""
    return not any(place.anchor for place in places)


def kafka_offsets(places: Iterable[Place], topics: Sequence[str]) -> Offsets:
    return {place.partition: place.offset % ERA for place in places if place.partition[0] in topics}


def lowest(positions: Sequence[Position]) -> Position:
    """A partition that one of them lacks was added since, and it has read nothing of it."""
    return {
        partition: min(
            (own.get(partition) or Place(partition, place.topic_id, 0) for own in positions),
            key=lambda each: each.offset,
        )
        for position in positions
        for partition, place in position.items()
    }
