"""The exactly-once job in one process, with no Beam: the reader, a ledger and the writer."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Final
from uuid import uuid4

import numpy as np

from dedup_transforms.core.micros import NEVER, SECOND, show_time
from dedup_transforms.core.records.columns import Reading
from dedup_transforms.core.rules.latest import Entry, decode_entries
from dedup_transforms.core.rules.ledger import Ledger, Verdicts
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import Verdict
from dedup_transforms.core.settings import Settings
from dedup_transforms.kafka.batch import Batch
from dedup_transforms.kafka.broker import Broker
from dedup_transforms.kafka.progress import Serial
from dedup_transforms.kafka.reader import Reader, Source
from dedup_transforms.kafka.recovery import Recovery
from dedup_transforms.kafka.writer import Target, Writer
from dedup_transforms.log import LOGGER, warn_of_invalid

_READ_SECONDS: Final = 0.1
_REPORT_EVERY: Final = 10 * SECOND


class InlineJob:
    """`run` may be called again after it has raised Interrupted. `counts` are of committed records."""

    def __init__(
        self,
        broker: Broker,
        source: Source,
        target: Target,
        criteria: Settings,
        clock: Callable[[], int],
        explains: bool = False,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._broker = broker
        self._source = source
        self._target = target
        self._criteria = criteria
        self._clock = clock
        self._explains = explains

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Recovers from the output topics, and goes on until it is told to stop."""
        with ExitStack() as stack:
            recovery = Recovery(self._broker, self._target, self._criteria, held=None)
            writer = stack.enter_context(closing(recovery.writer))
            ledger = new_ledger(self._criteria.rules)
            for seeds in recovery.seeds():
                if should_stop():
                    return
                ledger.apply([ledger.encode(seeds.rows, seeds.versions)], seeds.floor)
            reader = Reader(self._broker, self._source, self._criteria, recovery.position, self._clock)
            stack.callback(reader.close)
            serial = recovery.open(uuid4().hex, reader.position())
            LOGGER.info("Started, with %s keys from the output topics.", f"{len(ledger):,}")
            if ledger.floor != NEVER:
                LOGGER.info("Records from before %s are late.", show_time(ledger.floor))
            # A commit is mostly waiting, so the next batch is read and judged meanwhile.
            self._pump(
                reader, ledger, writer, serial, stack.enter_context(ThreadPoolExecutor(1)), should_stop
            )

    def _pump(
        self,
        reader: Reader,
        ledger: Ledger,
        writer: Writer,
        serial: Serial,
        pool: ThreadPoolExecutor,
        should_stop: Callable[[], bool],
    ) -> None:
        writing: Future[None] = pool.submit(lambda: None)
        reported_at = self._clock()
        while not should_stop():
            horizon = ledger.rules.horizon(reader.watermark)
            if found := reader.read(_READ_SECONDS):
                batch, reading = found
                verdicts = np.full(len(batch.records), Verdict.INVALID, np.uint8)
                verdicts[reading.valid], renewed = self._judge(ledger, batch, reading, horizon)
                ledger.forget(ledger.rules.horizon(reader.watermark))
                writing.result()
                writing = pool.submit(self._write, writer, serial := serial.next(), batch, verdicts, renewed)
            elif writing.done():
                writing.result()
            if self._clock() - reported_at >= _REPORT_EVERY:
                reported_at = self._clock()
                self._report(reader, ledger)
        writing.result()
        self._report(reader, ledger)

    def _judge(
        self, ledger: Ledger, batch: Batch, reading: Reading, horizon: int
    ) -> tuple[Verdicts, list[Entry]]:
        verdicts, changes, held_times = ledger.judge(reading.rows, horizon, reading.versions, self._explains)
        if held_times is not None:
            batch.note_held_times(reading.valid, verdicts, held_times)
        return verdicts, decode_entries(changes) if changes and ledger.rules.keeps_latest else []

    def _write(
        self, writer: Writer, serial: Serial, batch: Batch, verdicts: Verdicts, renewed: list[Entry]
    ) -> None:
        writer.write(serial, batch, verdicts, renewed)
        for problem in batch.problems.values():
            warn_of_invalid(problem.reason)
        counts = np.bincount(verdicts, minlength=len(Verdict)).tolist()
        self.counts.update({verdict.output: counts[verdict] for verdict in self._criteria.verdicts})
        if self._source.group_id:
            self._broker.commit(self._source.group_id, batch.position.offsets())

    def _report(self, reader: Reader, ledger: Ledger) -> None:
        counts = ", ".join(
            f"{self.counts[verdict.output]:,} {verdict.output}" for verdict in self._criteria.verdicts
        )
        watermark = "not known yet" if reader.watermark == NEVER else show_time(reader.watermark)
        LOGGER.info(
            "%s; lag %s; %s keys held; watermark %s", counts, f"{reader.lag:,}", f"{len(ledger):,}", watermark
        )
