"""Committing a lane's judged batches to the outputs, in one transaction with their entry."""

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np
from msgspec.structs import replace

from dedup_transforms.core.micros import NEVER, SECOND
from dedup_transforms.core.rules.ledger import Verdicts
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import CONFLICTS, LATE, UNIQUE, Verdict
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.kafka.client.batch import Columns
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.errors import Fenced
from dedup_transforms.kafka.protocol import headers
from dedup_transforms.kafka.protocol.changelog import Changelog
from dedup_transforms.kafka.protocol.entry import Entry, Stretch, with_stretch
from dedup_transforms.kafka.protocol.lane import JudgedBatch
from dedup_transforms.kafka.protocol.outputs import OutputTopics
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import UNSETTLED, Span, advance, slices
from dedup_transforms.kafka.protocol.reading import Problem

_CONFLICT: Final = Problem(
    "conflict", "it would be a duplicate, but what is compared differs from the first copy"
)
_LANES_APART: Final = 60 * SECOND
"""For so long a lane lists marks that it has forgotten, in case they are shared out with a slower one's."""


class Fence:
    """Making one fences all other writers of a lane. So `last` stays its last entry, or a commit fails."""

    def __init__(self, broker: Broker, plan: Plan, lane: int) -> None:
        target = plan.outputs
        topics = {*target.topics.values(), target.progress}
        self.transactor = broker.transactor(target.transactional_id(lane), topics)
        self.log = Changelog(broker, (target.progress, lane))
        self.last = self.log.last()
        self.next_offset = self.log.end
        """The next entry is at it, or after it."""

    def commit(self, entry: Entry) -> None:
        """With whatever has been sent."""
        records, self.last = entry.as_records(), None  # unknown, if the commit fails
        self.transactor.send(self.log.partition[0], records, self.log.partition[1])
        self.transactor.commit()
        self.last = entry
        self.next_offset += len(records) + 1  # and a marker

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
        self._outputs = OutputTopics(broker, plan, clock())
        self._fence = Fence(broker, plan, lane)
        last = self._fence.last
        if last is None or (last.generation.id, last.number) != (opening.generation.id, opening.number):
            self.close()
            raise Fenced

    @property
    def last(self) -> Entry:
        if self._fence.last is None:
            raise Fenced
        return self._fence.last

    def write(self, judged: Sequence[JudgedBatch]) -> None:
        last, now = self.last, self._clock()
        self._outputs.refresh(now)
        spans, newest = [], NEVER
        for own in judged:
            verdicts = np.where(own.earlier == UNSETTLED, own.verdicts, np.uint8(UNSETTLED))
            self._send(own, verdicts, now)
            spans += _settled(own.batch.spans, verdicts)
            on_time = ~np.isin(verdicts, (LATE, Verdict.INVALID, UNSETTLED))
            newest = max(newest, int(own.batch.times()[on_time].max(initial=NEVER)))
        self._fence.transactor.flush()
        entry = last.next(
            places=list(advance(last.position, (span.end for span in spans)).values()),
            watermark=judged[-1].watermark,
            floor=max(last.floor, self._rules.horizon(judged[-1].watermark)),
            unique=self._outputs.unique_ends(last.unique),
            spans=spans,
        )
        self._commit(entry, [part for own in judged for part in own.changes], newest, now)
        self._carry_forward(now)

    def close(self) -> None:
        self._fence.close()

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
                self._send_to(self._topics.get("invalid"), self._aside(judged, list(problems), problems), now)
            if verdict is UNIQUE:
                records = judged.batch.records.take(positions)
            elif verdict is CONFLICTS and topic == self._topics.get("invalid"):
                records = self._aside(judged, positions, dict.fromkeys(positions, _CONFLICT))
            else:
                records = self._aside(judged, positions, judged.batch.problems)
            self._send_to(topic, records, now)

    def _send_to(self, topic: str | None, records: Columns, now: int) -> None:
        if topic:
            self._outputs.restamp(topic, records, now)
            self._fence.transactor.send(topic, records)

    def _aside(self, judged: JudgedBatch, positions: list[int], problems: dict[int, Problem]) -> Columns:
        """The records, with the headers of a side output."""
        batch, records = judged.batch, judged.batch.records.take(positions)
        offsets = np.concatenate([span.offsets() for span in batch.spans])[positions].tolist()
        spans = np.cumsum([span.count for span in batch.spans]).searchsorted(positions, "right").tolist()
        is_late = judged.verdicts[positions[0]] == LATE
        missed = [headers.horizon(judged.horizon)] if is_late and judged.horizon != NEVER else []
        for own, (at, span, offset) in enumerate(zip(positions, spans, offsets, strict=True)):
            why = headers.reason(problems[at]) if at in problems else missed
            if at in judged.held_times:
                key = self._plan.settings.key_of(batch.records.element(at))
                why = [*why, *headers.match(key, judged.held_times[at])]
            records.add_headers(own, *why, headers.source(batch.spans[span].end.partition, offset))
        return records


def _settled(spans: Sequence[Span], verdicts: Verdicts) -> list[Span]:
    """With the verdicts of the records that are settled now, and without the others."""
    settled = []
    for span, own in slices(spans):
        is_new = verdicts[own] != UNSETTLED
        kept = span if is_new.all() else Span.of(span.end, span.offsets()[is_new])
        settled.append(replace(kept, verdicts=verdicts[own][is_new].tobytes(), tick=span.tick))
    return settled
