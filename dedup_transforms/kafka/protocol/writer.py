"""Committing a lane's judged batches to the outputs, in one transaction with their entry."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Final

import numpy as np
from msgspec.structs import replace

from dedup_transforms.core.errors import brief
from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.core.rules.ledger import Verdicts
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import CONFLICTS, LATE, UNIQUE, Verdict
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.kafka.client.batch import Columns, Partition
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.errors import Fenced, Interrupted, JobError, TooLarge
from dedup_transforms.kafka.protocol import headers
from dedup_transforms.kafka.protocol.changelog import Changelog
from dedup_transforms.kafka.protocol.entry import Entry, Stretch, with_stretch
from dedup_transforms.kafka.protocol.lane import JudgedBatch
from dedup_transforms.kafka.protocol.outputs import OutputTopics
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import ERA, UNSETTLED, Span, advance, slices
from dedup_transforms.kafka.protocol.reading import Batch, Problem

_CONFLICT: Final = Problem(
    "conflict", "it would be a duplicate, but what is compared differs from the first copy"
)
_LANES_APART: Final = 60 * SECOND
"""For so long a lane lists marks that it has forgotten, in case they are shared out with a slower one's."""
_SQUEEZE_FOR: Final = 60 * SECOND


class Fence:
    """Making one fences all other writers of a lane. So `last` stays its last entry, or a commit fails."""

    def __init__(self, broker: Broker, plan: Plan, lane: int, **how: bool) -> None:
        self._broker, target = broker, plan.outputs
        topics = {*target.topics.values(), target.progress}
        self.transactor = broker.transactor(target.transactional_id(lane), topics, **how)
        self.log = Changelog(broker, (target.progress, lane))
        self.last = self._opened = self.log.last()
        self.next_offset = self.log.end
        """The next entry is at it, or after it."""

    def commit(self, entry: Entry) -> None:
        """With whatever has been sent."""
        records, self.last = entry.as_records(), None  # unknown, if the commit fails
        with self.minding_expiry():
            self.transactor.send(self.log.partition[0], records, self.log.partition[1])
            self.transactor.commit()
        self.last = entry
        self.next_offset += len(records) + 1  # and a marker

    @contextmanager
    def minding_expiry(self) -> Iterator[None]:
        """Kafka also fences a writer whose transaction has expired. Then nobody else has the lane."""
        try:
            yield
        except Fenced:
            now, then = Changelog(self._broker, self.log.partition, stable=True).last(), self._opened
            if (now and (now.generation.id, now.is_closed)) == (
                then and (then.generation.id, then.is_closed)
            ):
                raise Interrupted("Kafka has ended the transaction, as it does after a long pause") from None
            raise

    def close(self) -> None:
        self.transactor.close()


class Writer:
    """A batch was judged on the state that its predecessor left, so it is written only straight after that.

    A writer starts only straight after its lane's `opening`, which keeps a worker that wakes from a freeze
    from adding to its successor's history.
    """

    def __init__(
        self, broker: Broker, plan: Plan, lane: int, opening: Entry, clock: Callable[[], int]
    ) -> None:
        self._broker, self._plan, self._clock = broker, plan, clock
        self._rules, self._topics = plan.settings.rules, plan.outputs.topics
        self._outputs, self._lane = OutputTopics(broker, plan, clock()), lane
        self._squeezes_until: int | None = None
        self._fence_after(opening)

    @property
    def last(self) -> Entry:
        if self._fence.last is None:
            raise Fenced
        return self._fence.last

    def write(self, judged: Sequence[JudgedBatch]) -> None:
        """Large records may have fitted the input only by a slower codec, so that is used while they come."""
        last, now = self.last, self._clock()
        self._outputs.refresh(now)
        try:
            self._write(judged, now)
        except TooLarge:
            if self._squeezes_until is not None:
                raise
            self.close()
            self._outputs = OutputTopics(self._broker, self._plan, now)
            self._fence_after(last, squeezes=True)
            self._squeezes_until = now + _SQUEEZE_FOR
            self._write(judged, now)
        self._carry_forward(now)
        if self._squeezes_until is not None and now > self._squeezes_until:
            self._squeezes_until = None
            self._fence_after(self.last)

    def close(self) -> None:
        self._fence.close()

    def _fence_after(self, entry: Entry, **how: bool) -> None:
        self._fence = Fence(self._broker, self._plan, self._lane, **how)
        last = self._fence.last
        if last is None or (last.generation.id, last.number) != (entry.generation.id, entry.number):
            self.close()
            raise Fenced

    def _write(self, judged: Sequence[JudgedBatch], now: int) -> None:
        last, spans, newest = self.last, [], NEVER
        with self._fence.minding_expiry():
            for own in judged:
                verdicts = np.where(own.earlier == UNSETTLED, own.verdicts, np.uint8(UNSETTLED))
                self._send(own, verdicts, now)
                spans += _settled(own.batch.spans, verdicts)
                on_time = ~np.isin(verdicts, (LATE, Verdict.INVALID, UNSETTLED))
                newest = max(newest, int(own.batch.times()[on_time].max(initial=NEVER)))
            self._fence.transactor.flush()
        has_valid = any((own.batch.times() != NEVER).any() for own in judged)
        entry = last.next(
            generation=replace(last.generation, parser=self._plan.parser) if has_valid else last.generation,
            places=list(advance(last.position, (span.end for span in spans)).values()),
            watermark=judged[-1].watermark,
            floor=max(last.floor, self._rules.horizon(judged[-1].watermark)),
            unique=self._outputs.unique_ends(last.unique),
            keys_held=judged[-1].keys_held,
            spans=spans,
        )
        self._commit(entry, [part for own in judged for part in own.changes], newest, now)

    def _commit(self, entry: Entry, changes: list[bytes], newest: int, now: int) -> None:
        if changes:
            added = Stretch(
                self._fence.next_offset, entry.number, entry.number, max(newest, entry.newest), now
            )
            entry.changes, entry.newest = changes, added.newest
            entry.stretches = with_stretch(entry.stretches, added)
        while entry.stretches and not self._rules.outlasts(entry.stretches[0].newest, entry.floor):
            if now - entry.stretches[:2][-1].written_at < _LANES_APART:
                break
            entry.forgotten, entry.stretches = entry.stretches[0].newest, entry.stretches[1:]
        self._fence.commit(entry)

    def _carry_forward(self, now: int) -> None:
        """Where the watermark stands still, marks matter for longer than retention keeps their entries."""
        last, partition = self.last, self._fence.log.partition
        if (
            not last.stretches
            or now - last.stretches[0].written_at < self._outputs.retention(partition[0]) // 4 * 3
        ):
            return
        ledger, oldest = new_ledger(self._rules), last.stretches[0]
        log = Changelog(self._broker, partition)
        if oldest.offset < log.start and (log.first_number() or 0) > oldest.first:
            return  # only a savepoint has them, which the next start finds out
        for entry in log.changes(last.generation.keyset, [oldest]):
            live = [
                part
                for part in entry.changes
                if self._rules.outlasts(ledger.decode(part)[0][:, TIME], last.floor).any()
            ]
            if live:
                self._commit(self.last.next(), live, NEVER, now)
        rest = [part for part in self.last.stretches if part.last > oldest.last]
        if rest and rest[0].first <= oldest.last:  # it was joined with its neighbour meanwhile
            rest[0] = replace(rest[0], first=oldest.last + 1)
        forgotten = max(last.forgotten, last.floor - self._rules.span)
        self._fence.commit(self.last.next(stretches=rest, forgotten=forgotten))

    def _send(self, judged: JudgedBatch, verdicts: Verdicts, now: int) -> None:
        if self._plan.outputs.discards_tombstones:
            verdicts = verdicts.copy()
            verdicts[[at for at, why in judged.batch.problems.items() if why.reason == "tombstone"]] = (
                UNSETTLED
            )
        for verdict in self._plan.settings.verdicts:
            topic, insert = self._topics.get(verdict.output), verdict is UNIQUE and self._plan.outputs.insert
            if not (topic or insert) or not (positions := np.flatnonzero(verdicts == verdict).tolist()):
                continue
            # The table goes first: a committed batch is never judged again, and an insert can be repeated.
            if insert and (refused := insert(judged.batch.records.take(positions))):
                problems = {positions[at]: problem for at, problem in refused.items()}
                records = self._aside(judged, list(problems), problems)
                self._send_to(self._topics.get("invalid"), records, judged.batch, list(problems), now)
            if verdict is UNIQUE:
                records = judged.batch.records.take(positions)
            elif verdict is CONFLICTS and topic == self._topics.get("invalid"):
                records = self._aside(judged, positions, dict.fromkeys(positions, _CONFLICT))
            else:
                records = self._aside(judged, positions, judged.batch.problems)
            self._send_to(topic, records, judged.batch, positions, now)

    def _send_to(
        self, topic: str | None, records: Columns, batch: Batch, positions: list[int], now: int
    ) -> None:
        if not topic:
            return
        self._outputs.restamp(topic, records, now)
        if self._squeezes_until is None:
            return self._fence.transactor.send(topic, records)
        limit = int(self._outputs.configs[topic].get("max.message.bytes") or 2**31)
        for own, at in enumerate(positions):
            try:
                self._fence.transactor.send(topic, records.take([own]))
                if records.size(own) > limit // 2:  # it is awaited, so that a refusal is known to be its own
                    self._fence.transactor.flush()
                    self._squeezes_until = now + _SQUEEZE_FOR
            except TooLarge:
                (((name, number), offset),) = _sources(batch, [at])
                raise JobError(
                    f"the record at offset {offset % ERA} in partition {number} of {brief(name)} has"
                    f" {records.size(own):,} bytes, too many for {brief(topic)}: raise that topic's"
                    f" max.message.bytes of {limit:,}, or your max.request.size"
                ) from None

    def _aside(self, judged: JudgedBatch, positions: list[int], problems: dict[int, Problem]) -> Columns:
        """The records, with the headers of a side output."""
        batch, records = judged.batch, judged.batch.records.take(positions)
        is_late = judged.verdicts[positions[0]] == LATE
        missed = [headers.horizon(judged.horizon)] if is_late and judged.horizon != NEVER else []
        for own, (at, source) in enumerate(zip(positions, _sources(batch, positions), strict=True)):
            why = headers.reason(problems[at]) if at in problems else missed
            if at in judged.held_times:
                key = self._plan.settings.key_of(batch.records.element(at))
                why = [*why, *headers.match(key, judged.held_times[at])]
            records.add_headers(own, *why, headers.source(*source))
        return records


def _sources(batch: Batch, positions: list[int]) -> list[tuple[Partition, int]]:
    offsets = np.concatenate([span.offsets() for span in batch.spans])[positions].tolist()
    spans = np.cumsum([span.count for span in batch.spans]).searchsorted(positions, "right").tolist()
    return [(batch.spans[span].end.partition, offset) for span, offset in zip(spans, offsets, strict=True)]


def _settled(spans: Sequence[Span], verdicts: Verdicts) -> list[Span]:
    """With the verdicts of the records that are settled now, and without the others."""
    settled = []
    for span, own in slices(spans):
        is_new = verdicts[own] != UNSETTLED
        kept = span if is_new.all() else Span.of(span.end, span.offsets()[is_new])
        settled.append(replace(kept, verdicts=verdicts[own][is_new].tobytes(), tick=span.tick))
    return settled
