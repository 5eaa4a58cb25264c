"""Entries and checkpoints of format 1, from release 0.2.0. Its entries point into the unique topic."""

from collections.abc import Iterator, Sequence
from typing import Final

import msgspec
import numpy as np

from dedup_transforms.core.micros import NEVER
from dedup_transforms.core.records.keys import fingerprint
from dedup_transforms.core.rules import latest
from dedup_transforms.core.rules.ledger import make_rows
from dedup_transforms.core.rules.rules import UNIQUE, Rules
from dedup_transforms.core.rules.table import Rows
from dedup_transforms.kafka.client.batch import Partition
from dedup_transforms.kafka.protocol.entry import ANY_PARSER, Entry, Generation
from dedup_transforms.kafka.protocol.plan import Routing
from dedup_transforms.kafka.protocol.position import Place, Span

FORMAT: Final = 1
HISTORY: Final = "0.2.0"

Marks = tuple[Rows, Sequence[bytes]]
"""Rows, and their versions where the latest is kept."""


class Format(msgspec.Struct):
    """What every format has."""

    format: int


class Serial(msgspec.Struct, frozen=True):
    epoch: str
    number: int


class _TopicPosition(msgspec.Struct):
    id: str
    offsets: list[int]
    times: list[int]


class OlderPosition(msgspec.Struct):
    topics: dict[str, _TopicPosition] = {}
    watermark: int = NEVER

    def places(self) -> list[Place]:
        return [
            Place((name, number), topic.id, offset, anchor=offset, time=time)
            for name, topic in self.topics.items()
            for number, (offset, time) in enumerate(zip(topic.offsets, topic.times, strict=True))
        ]


class Checkpoint(msgspec.Struct):
    token: str
    has_greeted: bool
    serial: Serial | None
    position: OlderPosition | None


class _Stored(msgspec.Struct, kw_only=True):
    serial: Serial
    job: str
    settings: dict[str, str]
    unique_id: str
    position: OlderPosition
    floor: int
    bookmark: list[int]
    """For each partition of the unique topic, an offset that this entry's records are at or after."""
    newest_before: int = NEVER
    newest: int = NEVER
    """The highest time of any on-time record, without and with this entry's."""
    settled: list[tuple[Partition, int, int, list[int], bytes]] = []
    """A run's first offset and its end, and the offsets and verdicts of those that were not unique."""
    renewals: list[tuple[bytes, int, int | None]] = []
    """The key and time of each repeat, and the emitted digest, which a conflict doesn't know."""
    renewed_versions: list[latest.Entry] = []
    seen_since: tuple[int, int, list[int]] | None = None
    """The last that was given, and the first entry and offsets of the unique topic that it relied on."""


class OlderEntry(Entry, kw_only=True):
    stored: _Stored

    @classmethod
    def decode(cls, value: bytes) -> "OlderEntry":
        own = msgspec.msgpack.decode(value, type=_Stored)
        generation = Generation(
            parser=ANY_PARSER,
            id=own.serial.epoch,
            job=own.job,
            history=HISTORY,
            keyset="",
            routing=Routing(),
            settings=own.settings,
        )
        places = {place.partition: place for place in own.position.places()}
        spans = []
        for partition, start, end, offsets, others in own.settled:
            verdicts = np.full(end - start, UNIQUE, np.uint8)
            verdicts[np.array(offsets, np.int64) - start] = list(others)
            spans.append(Span(places[partition], end - start, start, verdicts=verdicts.tobytes()))
        return cls(
            generation=generation,
            number=own.serial.number,
            places=list(places.values()),
            watermark=own.position.watermark,
            floor=own.floor,
            spans=spans,
            stored=own,
        )

    def renewed(self, rules: Rules, are_conflicts: bool) -> Iterator[Marks]:
        own = [mark for mark in self.stored.renewals if (mark[2] is None) == are_conflicts]
        marks = [(fingerprint(key), time, digest or 0, b"") for key, time, digest in own]
        if marks := marks + ([] if are_conflicts else self.stored.renewed_versions):
            keys, times, digests, versions = zip(*marks, strict=True)
            rows = make_rows(b"".join(keys), times, digests if rules.compares else None)
            yield rows, versions if rules.keeps_latest else ()
