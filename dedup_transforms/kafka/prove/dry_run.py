"""Judging a topic as a job would have that was running while its records came. Nothing is written.

A job in a backlog moves its watermark once in many thousand records, and would need far less lateness than
one that keeps up. So the partitions are replayed together, with their Kafka timestamps as the clock.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, cycle, islice, pairwise
from typing import Final

import numpy as np

from dedup_transforms.core.micros import LATEST, NEVER, SECOND
from dedup_transforms.core.rules.ledger import row_width
from dedup_transforms.core.rules.ledgers import new_ledger
from dedup_transforms.core.rules.rules import LATE, UNIQUE
from dedup_transforms.core.rules.table import TIME
from dedup_transforms.files.originals import Originals
from dedup_transforms.files.tally import Tally
from dedup_transforms.kafka.protocol.position import ERA, Place
from dedup_transforms.kafka.protocol.reading import read_records
from dedup_transforms.kafka.protocol.watermark import IDLE_AFTER, PartitionTime, believe_idle, slowest
from dedup_transforms.kafka.prove.scanner import Numbers, Scanner
from dedup_transforms.kafka.prove.spool import Spool, Table, fill, join, row_type

_RETRIES_EVERY: Final = 2_000_000
_SAMPLE: Final = 10_000
_WITNESSES: Final = np.arange(1, 6)


class DryRun:
    def __init__(self, scanner: Scanner) -> None:
        plan = scanner.plan
        self._scanner, self._settings, self._topics = scanner, plan.settings, plan.source.topics
        self.tally = Tally([0] * len(plan.settings.verdicts))
        self.ledger, self._originals = new_ledger(plan.settings.rules), Originals()
        self._emitted: Counter[int] = Counter()
        """By the second of their event time."""
        self._times = [PartitionTime(plan.settings.rules.lateness) for _ in scanner.origins]
        self._heard_at: list[int] = []
        self._watermark = NEVER
        self._versions: Sequence[bytes] = [b""]

    def run(self, since: int, now: int) -> None:
        scanner, tally = self._scanner, self.tally
        ends = scanner.broker.ends(scanner.partitions(*self._topics), stable=True)
        with closing(Spool(row_type(self._settings, "spot", "arrival", "earliest"))) as spool:
            total = unmatched = 0
            for records, spots, unreadable in scanner.read(scanner.starts(ends, since), ends):
                reading = read_records(self._settings, records, now, unreadable)
                tally.add(np.empty(0, np.uint8), reading.problems, lambda at: scanner.show(spots[at]))  # noqa: B023
                rows = np.zeros(len(records), spool.dtype)
                fill(rows, reading)
                rows["spot"], rows["arrival"] = spots, records.stamps().clip(0, now)
                rows["earliest"][reading.valid] = reading.earliest
                spool.add(rows.take(reading.valid), spots[reading.valid] // ERA)
                total += len(records)
            for rows in _merged([_arriving(spool.parts(pile)) for pile in range(len(self._times))]):
                self._judge(rows)
                if (unmatched := unmatched + len(rows)) >= _RETRIES_EVERY:
                    tally.add_retries(self._originals.take_retries(self.ledger))
                    unmatched = 0
                scanner.on_progress(f"{tally.records:,} records judged", tally.records / total)
        tally.add_retries(self._originals.take_retries(self.ledger))
        tally.evicted = self.ledger.evicted

    def key_bytes(self) -> float:
        """Measured on a ledger of made-up keys, with the topic's last versions."""
        ledger = new_ledger(replace(self._settings.rules, max_keys=None))
        rows = np.random.default_rng(0).integers(-(2**63), 2**63, (_SAMPLE, row_width(ledger.rules)))
        rows[:, TIME] = 0
        ledger.apply([ledger.encode(rows, list(islice(cycle(self._versions), _SAMPLE)))])
        return ledger.nbytes / _SAMPLE

    def most_keys(self, span: int) -> int:
        """That a job would hold if each stayed so long. Past the records' own span, their rate goes on."""
        seconds, counts = np.array(sorted(self._emitted.items()), np.int64).reshape(-1, 2).T
        if not len(seconds):
            return 0
        length, totals = span // SECOND + 1, np.r_[0, counts.cumsum()]
        most = int((totals[seconds.searchsorted(seconds + length)] - totals[:-1]).max())
        most = max(most, int(totals[-1]) * length // int(seconds[-1] - seconds[0] + 1))
        return min(most, self._settings.rules.max_keys or most)

    def _judge(self, rows: Table) -> None:
        settings, times = self._settings, rows["time"]
        ticks = np.split(rows, np.flatnonzero(np.diff(rows["arrival"] // IDLE_AFTER)) + 1)
        settled, watermarks = np.concatenate([self._advance(tick) for tick in ticks], axis=1)
        lateness = settings.rules.lateness
        names = ["high", "low", "time", "digest"][: 3 + settings.rules.compares]
        keyed = np.stack([rows[name] for name in names], axis=1)
        on_time, verdicts = times + lateness >= watermarks, np.full(len(rows), LATE, np.uint8)
        versions = rows["version"][on_time].tolist() if settings.keeps_latest else ()
        self._versions = versions or self._versions
        horizons = np.maximum(settled[on_time], NEVER + lateness) - lateness
        verdicts[on_time] = self.ledger.judge(keyed[on_time], horizons, versions).verdicts
        self.tally.add(verdicts, {}, str)
        self.tally.add_times(times, watermarks)
        self._originals.add(keyed, verdicts, watermarks)
        seconds, counts = np.unique(times[verdicts == UNIQUE] // SECOND, return_counts=True)
        self._emitted.update(dict(zip(seconds.tolist(), counts.tolist(), strict=True)))

    def _advance(self, tick: Table) -> Numbers:
        """For each record: the watermark before this tick, and the highest that the record could have met."""
        began, owners = int(tick["arrival"][0]), tick["spot"] // ERA
        self._heard_at = self._heard_at or [began] * len(self._times)
        for own, heard_at in zip(self._times, self._heard_at, strict=True):
            if began - heard_at >= IDLE_AFTER:
                own.confirm(True, began - IDLE_AFTER)
                own.confirm(True, began)
        believe_idle(self._times)
        before, reached = self._move_on(), np.empty(len(tick), np.int64)
        for owner in np.unique(owners).tolist():
            chosen = np.flatnonzero(owners == owner)
            times, self._heard_at[owner] = tick["earliest"][chosen], int(tick["arrival"][chosen[-1]])
            reached[chosen] = np.maximum.accumulate(np.r_[before, times[:-1]])
            self._times[owner].observe(times, 0, self._heard_at[owner])
        return np.stack([np.full(len(tick), before), reached.clip(before, self._move_on())])

    def _move_on(self) -> int:
        follows_clock = self._settings.times.event_time is None
        places = (
            Place(("", 0), "", 0, time=own.clock_time() if follows_clock else own.time, is_idle=own.is_idle)
            for own in self._times
        )
        self._watermark = max(self._watermark, slowest(places, follows_clock))
        return self._watermark


def _arriving(parts: Iterator[Table]) -> Iterator[Table]:
    """Makes one partition's arrivals rise. A timestamp that those after it are behind says nothing."""
    reached = 0
    for rows, after in pairwise(chain(parts, [None])):
        assert rows is not None
        stamps = np.r_[rows["arrival"], (rows[:0] if after is None else after)["arrival"], LATEST]
        own = rows["arrival"].copy()
        for step in (1, 512):
            later = stamps.take(np.arange(len(own))[:, None] + step * _WITNESSES, mode="clip")
            own[(later < own[:, None] - IDLE_AFTER).sum(axis=1) > len(_WITNESSES) // 2] = 0
        first = reached or int(own[own.astype(bool).argmax()])
        rows["arrival"] = np.maximum.accumulate(np.maximum(own, first))
        reached = int(rows["arrival"][-1])
        yield rows


def _merged(partitions: list[Iterator[Table]]) -> Iterator[Table]:
    heads = {parts: rows for parts in partitions if (rows := next(parts, None)) is not None}
    while heads:
        limit, taken = min(rows["arrival"][-1] for rows in heads.values()), []
        for parts, rows in list(heads.items()):
            cut = rows["arrival"].searchsorted(limit, "right")
            taken.append(rows[:cut])
            if (rest := rows[cut:] if cut < len(rows) else next(parts, None)) is None:
                del heads[parts]
            else:
                heads[parts] = rest
        together = join(taken)
        yield together.take(together["arrival"].argsort(kind="stable"))
