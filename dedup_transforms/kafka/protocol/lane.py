"""A lane is one ordered history: a share of the keys, with its own position, transactional id and changelog.

    reader ─┐            ┌─▶ lane 0: judge, commit ─▶ outputs, progress partition 0
    reader ─┼─ by key ───┼─▶ lane 1: judge, commit ─▶ outputs, progress partition 1
    reader ─┘            └─▶ ...

Every batch is offered to every lane, which takes the records of its keys. So copies meet in one lane, and no
lane waits for another. A lane's life is one generation (generation.py):

1. It *restores* its keys, by applying the changes that its entries hold.
2. It *admits* each batch. Reading starts at the lowest of the old lanes' positions, or at a checkpoint, so
   some records may be settled already. They are known by their offsets, and keep their verdicts.
3. The others are judged, in the order of admission, by the watermark before their batch.
4. Its writer (writer.py) commits them in that order, with their changes and the new position.

So no committed record is judged again, and each new one is judged on the state that the output stands for.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.core.rules.ledger import Verdicts
from dedup_transforms.core.rules.rules import CONFLICTS, DUPLICATES, Verdict
from dedup_transforms.core.shard.messages import pick
from dedup_transforms.kafka.client.batch import Offsets, Partition
from dedup_transforms.kafka.client.broker import Broker, require_topics
from dedup_transforms.kafka.errors import JobError
from dedup_transforms.kafka.protocol.changelog import Changelog
from dedup_transforms.kafka.protocol.entry import Entry
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import UNSETTLED, Position, Span, advance, slices
from dedup_transforms.kafka.protocol.reading import Batch
from dedup_transforms.kafka.protocol.watermark import awake, slowest

OUT_OF_REACH = "the progress topic no longer reaches back to the savepoint: start without it"


@dataclass
class JudgedBatch:
    batch: Batch
    earlier: Verdicts
    """Those of the records that were settled before, and UNSETTLED for the others."""
    verdicts: Verdicts
    horizon: int
    """What its late records missed."""
    watermark: int
    """After it."""
    changes: list[bytes] = field(default_factory=list)
    held_times: dict[int, int] = field(default_factory=dict)
    """With `explain`: the time that was held for each duplicate or conflict."""
    keys_held: int = 0
    """After it, if that is known."""

    @classmethod
    def of(cls, batch: Batch, earlier: Verdicts, horizon: int, watermark: int) -> "JudgedBatch":
        """A record that is not settled is invalid, until a verdict is taken in for it."""
        verdicts = np.where(earlier == UNSETTLED, np.uint8(Verdict.INVALID), earlier)
        return cls(batch, earlier, verdicts, horizon, watermark)

    def take_in(
        self, positions: NDArray[np.integer], verdicts: Verdicts, changes: bytes, held_times: ArrayLike | None
    ) -> None:
        self.verdicts[positions] = verdicts
        self.changes += [changes] if changes else []
        if held_times is not None:
            repeats = (verdicts == DUPLICATES) | (verdicts == CONFLICTS)
            held = np.asarray(held_times)[repeats].tolist()
            self.held_times.update(zip(positions[repeats].tolist(), held, strict=True))


def unsettled(reading: Reading, earlier: Verdicts) -> Reading:
    """Those of its rows that are to be judged."""
    if len(kept := np.flatnonzero(earlier[reading.valid] == UNSETTLED)) == len(reading.valid):
        return reading
    return Reading(reading.rows[kept], reading.valid[kept], [], {}, pick(reading.versions, kept))


class Frontier:
    """How far all readers have come. Its watermark never falls, and stands still below the offsets `until`.

    Those records are read again, and one that was on time must not be behind the watermark now.
    """

    def __init__(self, plan: Plan, position: Position, watermark: int, until: Offsets) -> None:
        self.watermark = watermark
        self._position = {
            part: place for part, place in awake(position).items() if part[0] in plan.source.topics
        }
        self._until = until
        self._follows_clock = plan.settings.times.event_time is None

    def advance(self, spans: Sequence[Span]) -> None:
        position = advance(self._position, (span.end for span in spans))
        self._until = {
            part: offset
            for part, offset in self._until.items()
            if part in position and position[part].offset < offset
        }
        if not self._until:
            self.watermark = max(self.watermark, slowest(position.values(), self._follows_clock))


class Lane:
    """`opening` is its first entry, if it has a changelog. Reading starts at `start`."""

    def __init__(
        self, broker: Broker, plan: Plan, number: int, opening: Entry | None, start: Position, watermark: int
    ) -> None:
        self._broker, self._plan, self._number, self._opening = broker, plan, number, opening
        self._start = {partition: place.offset for partition, place in start.items()}
        highest = opening.highest() if opening else {}
        self._read_again = {part: end for part, end in highest.items() if end > self._start.get(part, 0)}
        self._frontier = Frontier(plan, start, watermark, self._read_again)
        self._settled: dict[Partition, tuple[NDArray[np.int64], Verdicts]] | None = None

    @property
    def watermark(self) -> int:
        return self._frontier.watermark

    @property
    def horizon(self) -> int:
        horizon = self._plan.settings.rules.horizon(self.watermark)
        return max(horizon, self._opening.floor) if self._opening else horizon

    def restore(self, after: int = -1) -> Iterator[bytes]:
        """The changes whose marks may still matter, in entries with numbers above `after`."""
        if opening := self._opening:
            rules = self._plan.settings.rules
            live = [part for part in opening.stretches if rules.outlasts(part.newest, opening.floor)]
            log = Changelog(self._broker, (self._plan.outputs.progress, self._number))
            for entry in log.changes(opening.generation.keyset, live, after):
                yield from entry.changes

    def admit(self, spans: Sequence[Span]) -> Verdicts:
        """The verdicts of a batch's records, with UNSETTLED for those that are to be judged."""
        verdicts = np.full(sum(span.count for span in spans), UNSETTLED, np.uint8)
        for span, own in slices(spans):
            if span.count and span.first < self._read_again.get(span.end.partition, 0):
                verdicts[own] = self._look_up(span.end.partition, span.offsets())
        self._frontier.advance(spans)
        return verdicts

    def _look_up(self, partition: Partition, offsets: NDArray[np.int64]) -> Verdicts:
        assert self._opening
        if self._settled is None:
            self._settled = self._load()
        verdicts = np.full(len(offsets), UNSETTLED, np.uint8)
        if partition in self._settled:
            known, own = self._settled[partition]
            at = known.searchsorted(offsets).clip(max=len(known) - 1)
            verdicts = np.where(known[at] == offsets, own[at], verdicts)
        place = self._opening.position.get(partition)
        if place and (verdicts[offsets < place.offset] == UNSETTLED).any():
            raise JobError(OUT_OF_REACH)
        return verdicts

    def _load(self) -> dict[Partition, tuple[NDArray[np.int64], Verdicts]]:
        """From every partition of the progress topic, since a record may have gone to another lane then."""

        def is_early_enough(entry: Entry) -> bool:
            highest = entry.highest()
            return all(highest.get(part, 0) <= self._start.get(part, 0) for part in self._read_again)

        topic, found = self._plan.outputs.progress, defaultdict(list)
        for number in range(require_topics(self._broker, [topic])[topic].partitions):
            log = Changelog(self._broker, (topic, number), stable=True)
            for at, entry in enumerate(log.since(is_early_enough)):
                if not at and log.start and not is_early_enough(entry):
                    raise JobError(OUT_OF_REACH)
                for span in entry.spans:
                    if span.count and span.end.partition in self._read_again:
                        found[span.end.partition].append(span)
        settled = {}
        for partition, spans in found.items():
            offsets = np.concatenate([span.offsets() for span in spans])
            order = offsets.argsort()
            verdicts = np.frombuffer(b"".join(span.verdicts for span in spans), np.uint8)
            settled[partition] = offsets[order], verdicts[order]
        return settled
