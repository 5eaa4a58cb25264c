"""Records in batches, a list for each of their parts, and where in Kafka they come from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final

import msgspec
import numpy as np
from numpy.typing import NDArray

from dedup_transforms.core.micros import NEVER
from dedup_transforms.kafka.records import KafkaHeader, KafkaRecord

Partition = tuple[str, int]
Offsets = dict[Partition, int]
Header = tuple[str, bytes | None]
Headers = list[Header] | None

NO_TIMESTAMP: Final = -1
NO_EPOCH: Final = -1


class Columns(msgspec.Struct, array_like=True):
    keys: list[bytes | None] = []
    values: list[bytes | None] = []
    timestamps: list[int] = []
    headers: list[Headers] = []

    def __len__(self) -> int:
        return len(self.values)

    def take(self, positions: Sequence[int]) -> "Columns":
        keys, values, timestamps, headers = self.keys, self.values, self.timestamps, self.headers
        return Columns(
            [keys[at] for at in positions],
            [values[at] for at in positions],
            [timestamps[at] for at in positions],
            [headers[at] for at in positions],
        )

    def size(self, at: int) -> int:
        headers = sum(len(name) + len(value or b"") for name, value in self.headers[at] or ())
        return len(self.keys[at] or b"") + len(self.values[at] or b"") + headers

    def add_headers(self, at: int, *headers: Header) -> None:
        self.headers[at] = [*(self.headers[at] or ()), *headers]

    def header(self, name: str) -> list[bytes | None]:
        """Each record's last value of that name."""
        return [
            (own[-1][1] if own[-1][0] == name else dict(own).get(name)) if own else None
            for own in self.headers
        ]

    def element(self, at: int) -> KafkaRecord:
        headers, stamp = list(map(KafkaHeader._make, self.headers[at] or ())), self.timestamps[at]
        return KafkaRecord(self.keys[at], self.values[at], headers, None if stamp == NO_TIMESTAMP else stamp)

    def elements(self) -> list[KafkaRecord]:
        return list(map(self.element, range(len(self))))

    def stamps(self) -> NDArray[np.int64]:
        """The timestamps in microseconds, with NEVER for a record that has none, or one past all dates."""
        millis = np.array(self.timestamps, np.int64)
        return np.where((millis < 0) | (millis > 2**62 // 1000), NEVER, millis * 1000)


@dataclass
class Run:
    """Some neighbouring records of a fetch, which come from one partition."""

    partition: Partition
    offsets: list[int]
    epoch: int = NO_EPOCH
    """That of the leader which wrote the last of them."""


@dataclass
class Fetch:
    records: Columns = field(default_factory=Columns)
    runs: list[Run] = field(default_factory=list)
    reached: Offsets = field(default_factory=dict)
    """The next offset of each partition that moved. Markers and aborted records move it too."""
    ends: Offsets = field(default_factory=dict)
    """Of those that gave records, as their brokers last said."""
    lost: dict[Partition, int | None] = field(default_factory=dict)
    """Those whose next offset is gone. If their log was cut, and it is known, the offset of the cut."""
    unreadable_headers: list[int] = field(default_factory=list)

    def slices(self) -> Iterator[tuple[Run, slice]]:
        """Each run, with the positions of its records."""
        start = 0
        for run in self.runs:
            yield run, slice(start, start := start + len(run.offsets))
