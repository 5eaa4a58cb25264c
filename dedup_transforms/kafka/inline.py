"""The job in one process, with no Beam: one reader, and one lane whose keys are in a ledger."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Final

import numpy as np

from dedup_transforms.core.micros import NEVER, SECOND, show_time
from dedup_transforms.core.records.parsed import Reading
from dedup_transforms.core.rules.ledger import Ledger
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.kafka.client.broker import Broker
from dedup_transforms.kafka.protocol.generation import Opening
from dedup_transforms.kafka.protocol.lane import JudgedBatch, Lane, unsettled
from dedup_transforms.kafka.protocol.plan import Plan
from dedup_transforms.kafka.protocol.position import UNSETTLED, kafka_offsets
from dedup_transforms.kafka.protocol.reader import Reader
from dedup_transforms.kafka.protocol.reading import Batch
from dedup_transforms.kafka.protocol.writer import Writer
from dedup_transforms.log import LOGGER, warn_of_invalid

_READ_SECONDS: Final = 0.1
_REPORT_EVERY: Final = 10 * SECOND
_REPORT_RESTORE_EVERY: Final = 2 * SECOND


class InlineJob:
    """`run` may be called again after it has raised Interrupted. `counts` are of committed records."""

    def __init__(self, broker: Broker, plan: Plan, clock: Callable[[], int], explains: bool = False) -> None:
        self.counts: Counter[str] = Counter()
        self.has_started = False
        self._broker, self._plan, self._clock, self._explains = broker, plan, clock, explains

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Restores its keys from the progress topic, and goes on until it is told to stop."""
        opening = Opening(self._broker, self._plan, None, self._clock)
        self.has_started = True
        if any(should_stop() for _ in opening.steps()):
            return
        plan, (entry,) = opening.plan, opening.entries
        lane = Lane(self._broker, plan, 0, entry, entry.position, entry.watermark)
        ledger = new_ledger(plan.settings.rules)
        ledger.apply(self._restoring(lane.restore(), ledger, should_stop), entry.floor)
        if should_stop():
            return
        with (
            closing(Writer(self._broker, plan, 0, entry, self._clock)) as writer,
            closing(Reader(self._broker, plan, entry.position, self._clock, _REPORT_EVERY)) as reader,
            ThreadPoolExecutor(1) as pool,
        ):
            LOGGER.info("Started, with %s keys.", f"{len(ledger):,}")
            if ledger.floor != NEVER:
                LOGGER.info("Records from before %s are late.", show_time(ledger.floor))
            # A commit is mostly waiting, so the next batch is read and judged meanwhile.
            writing: Future[None] = pool.submit(lambda: None)
            reported_at = self._clock()
            while not should_stop():
                if found := reader.read(_READ_SECONDS):
                    judged = self._judge(lane, ledger, *found)
                    writing.result()
                    writing = pool.submit(self._write, writer, judged)
                elif writing.done():
                    writing.result()
                if self._clock() - reported_at >= _REPORT_EVERY:
                    reported_at = self._clock()
                    self._report(reader, lane, ledger)
            writing.result()
            self._report(reader, lane, ledger)

    def _restoring(
        self, changes: Iterable[bytes], ledger: Ledger, should_stop: Callable[[], bool]
    ) -> Iterator[bytes]:
        reported_at = NEVER
        for part in changes:
            if should_stop():
                return
            if self._clock() - reported_at >= _REPORT_RESTORE_EVERY:
                reported_at = self._clock()
                LOGGER.info("Restoring keys from the progress topic: %s so far.", f"{len(ledger):,}")
            yield part

    def _judge(self, lane: Lane, ledger: Ledger, batch: Batch, reading: Reading) -> JudgedBatch:
        horizon = lane.horizon
        earlier = lane.admit(batch.spans)
        reading = unsettled(reading, earlier)
        verdicts, changes, held_times = ledger.judge(reading.rows, horizon, reading.versions, self._explains)
        judged = JudgedBatch.of(batch, earlier, max(horizon, ledger.floor), lane.watermark)
        judged.take_in(reading.valid, verdicts, changes, held_times)
        ledger.forget(lane.horizon)
        return judged

    def _write(self, writer: Writer, judged: JudgedBatch) -> None:
        writer.write([judged])
        for problem in judged.batch.problems.values():
            warn_of_invalid(problem.reason)
        counts = np.bincount(judged.verdicts[judged.earlier == UNSETTLED], minlength=len(Verdict)).tolist()
        self.counts.update({verdict.output: counts[verdict] for verdict in self._plan.settings.verdicts})
        if group := self._plan.source.group_id:
            self._broker.commit(group, kafka_offsets(writer.last.places, self._plan.source.topics))

    def _report(self, reader: Reader, lane: Lane, ledger: Ledger) -> None:
        counts = ", ".join(
            f"{self.counts[own.output]:,} {own.output}" for own in self._plan.settings.verdicts
        )
        lag = "not known" if reader.lag is None else f"{reader.lag:,}"
        watermark = "not known yet" if lane.watermark == NEVER else show_time(lane.watermark)
        LOGGER.info("%s; lag %s; %s keys held; watermark %s", counts, lag, f"{len(ledger):,}", watermark)
