"""The job in one process, with no Beam: one reader, and one lane whose keys are in a ledger."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Final

import numpy as np

from dedup_transforms.core.micros import NEVER, SECOND, show_time
from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import LATE, Verdict
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.protocol.entry import Entry
from dedup_transforms.kafka.protocol.generation import Opening
from dedup_transforms.kafka.protocol.lane import JudgedBatch, Lane, unsettled
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import UNSETTLED, kafka_offsets
from dedup_transforms.kafka.protocol.reader import Reader
from dedup_transforms.kafka.protocol.reading import Batch
from dedup_transforms.kafka.protocol.writer import Writer
from dedup_transforms.log import LOGGER, warn_of_invalid

_READ_SECONDS: Final = 0.1
_COMMIT_STILL_EVERY: Final = 10 * SECOND


class InlineJob:
    """`run` may be called again after it has ended or raised. Other threads may read the attributes."""

    def __init__(self, broker: Broker, plan: Plan, clock: Callable[[], int], explains: bool = False) -> None:
        self.counts: Counter[str] = Counter()
        """Of what this process has committed: each output's records, `kafka_commits` and `late_by_ms`."""
        self.ledger = new_ledger(plan.settings.rules)
        self.is_active = False
        self.last: Entry | None = None
        """The last entry that it has written or read."""
        self.committed_at: int | None = None
        self.stalled_since: int | None = None
        """When records first came since the watermark moved."""
        self._broker, self._plan, self._clock, self._explains = broker, plan, clock, explains
        self._held: Entry | None = None
        """The ledger has the marks up to this entry, and no others. Without one it is of no use."""

    def restore(self, entry: Entry, should_stop: Callable[[], bool]) -> None:
        """Brings the keys up to this entry, reading only those that it lacks."""
        held, self._held, self.last = self._held, None, entry
        if not (held and held.generation.keyset == entry.generation.keyset and held.number <= entry.number):
            held, self.ledger = None, new_ledger(self._plan.settings.rules)
        lane = Lane(self._broker, self._plan, 0, entry, entry.position, entry.watermark)
        changes = lane.restore(held.number if held else -1)
        # Once ended it stays so, though a replica that the group has passed over may be chosen again.
        going_on = iter(should_stop, True)
        self.ledger.expect(entry.keys_held)
        self.ledger.apply((own for own, _ in zip(changes, going_on, strict=False)), entry.floor)
        self.ledger.expect(0)
        self._held = None if next(going_on, True) else entry

    def follow(self, entries: Sequence[Entry]) -> bool:
        """Applies entries that another replica has written. Returns False if they need a `restore`."""
        for entry in entries:
            held = self._held
            if held is None or held.generation.id != entry.generation.id or entry.number > held.number + 1:
                return False
            if entry.number > held.number:
                self.ledger.apply(entry.changes, entry.floor)
                self._held = entry
                self._note(entry)
        return True

    def forget(self) -> None:
        """After a failure, which may have been the loss of entries that it has applied."""
        self._held = None

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Fences any other writer, and goes on until it is told to stop."""
        opening = Opening(self._broker, self._plan, None, self._clock)
        if any(should_stop() for _ in opening.steps()):
            return
        plan, (entry,) = opening.plan, opening.entries
        self.restore(entry, should_stop)
        if self._held is None:
            return
        self._held = None  # judging adds marks that may never be committed
        self._note(entry)
        lane = Lane(self._broker, plan, 0, entry, entry.position, entry.watermark)
        try:
            self.is_active = True
            with (
                closing(Writer(self._broker, plan, 0, entry, self._clock)) as writer,
                closing(
                    Reader(self._broker, plan, entry.position, self._clock, _COMMIT_STILL_EVERY)
                ) as reader,
                ThreadPoolExecutor(1) as pool,
            ):
                LOGGER.info("Started, with %s keys.", f"{len(self.ledger):,}")
                if self.ledger.floor != NEVER:
                    LOGGER.info("Records from before %s are late.", show_time(self.ledger.floor))
                # A commit is mostly waiting, so the next batch is read and judged meanwhile.
                writing: Future[None] = pool.submit(lambda: None)
                while not should_stop():
                    if found := reader.read(_READ_SECONDS):
                        judged = self._judge(lane, *found)
                        writing.result()
                        writing = pool.submit(self._write, writer, judged)
                    elif writing.done():
                        writing.result()
                writing.result()
        finally:
            self.is_active = False

    def _judge(self, lane: Lane, batch: Batch, reading: Reading) -> JudgedBatch:
        ledger, horizon = self.ledger, lane.horizon
        earlier = lane.admit(batch.spans)
        reading = unsettled(reading, earlier)
        verdicts, changes, held_times = ledger.judge(reading.rows, horizon, reading.versions, self._explains)
        judged = JudgedBatch.of(batch, earlier, max(horizon, ledger.floor), lane.watermark)
        judged.take_in(reading.valid, verdicts, changes, held_times)
        ledger.forget(lane.horizon)
        judged.keys_held = len(ledger)
        return judged

    def _write(self, writer: Writer, judged: JudgedBatch) -> None:
        writer.write([judged])
        self._note(writer.last)
        for problem in judged.batch.problems.values():
            if problem.reason != "tombstone" or not self._plan.outputs.discards_tombstones:
                warn_of_invalid(problem.reason)
        is_new = judged.earlier == UNSETTLED
        counts = np.bincount(judged.verdicts[is_new], minlength=len(Verdict)).tolist()
        late_by = (judged.horizon - judged.batch.times()[is_new & (judged.verdicts == LATE)]).clip(0)
        self.counts.update({verdict.output: counts[verdict] for verdict in self._plan.settings.verdicts})
        self.counts.update(kafka_commits=1, late_by_ms=int((-(-late_by // 1000)).sum()))
        if group := self._plan.source.group_id:
            self._broker.commit(group, kafka_offsets(writer.last.places, self._plan.source.topics))

    def _note(self, entry: Entry) -> None:
        self.committed_at = self._clock()
        if self.last and entry.watermark > self.last.watermark:
            self.stalled_since = None
        elif self.stalled_since is None and any(span.count for span in entry.spans):
            self.stalled_since = self.committed_at
        self.last = entry
